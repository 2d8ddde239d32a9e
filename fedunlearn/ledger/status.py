"""A run at a glance."""

from typing import Any

from pydantic import BaseModel

from fedunlearn.ledger.folder import RunFolder
from fedunlearn.ledger.request import Request


class Dropped(BaseModel, frozen=True):
    round: int
    client: str
    reason: str


class Status(BaseModel, frozen=True):
    run: str
    strategy: str
    rounds: int
    """Completed."""
    model_sha256: str | None
    accuracy: float | None
    """Of the served model, where it has been measured."""
    classes: tuple[int | str, ...]
    clients: dict[str, str]
    empty_clients: tuple[str, ...]
    dropped_replies: list[Dropped]
    requests: list[Request]
    details: dict[str, Any]
    """What is particular to the strategy or the methods in use."""


def read(folder: RunFolder) -> Status:
    with folder.database.transaction(write=False):
        served, standing = folder.database.fact("served") or {}, folder.standing()
        return Status(
            run=folder.brief.run,
            strategy=folder.settings.strategy,
            rounds=served.get("rounds", 0),
            model_sha256=served.get("sha256"),
            accuracy=served.get("accuracy"),
            classes=folder.brief.data.classes,
            clients=standing.states,
            empty_clients=folder.manifest.empty,
            dropped_replies=[record.notes for record in folder.store.all("dropped")],
            requests=standing.requests,
            details=served.get("details", {}),
        )
