"""A run at a glance."""

from typing import Any

from pydantic import BaseModel

from fedunlearn.core.task_names import DEFAULT_TASK
from fedunlearn.storage.app import App
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.request import Request


class Dropped(BaseModel, frozen=True):
    round: int
    client: str
    reason: str


class Status(BaseModel, frozen=True):
    run: str
    strategy: str
    rounds: int
    """How many rounds are complete."""
    model_sha256: str | None
    accuracy: float | None
    """The served model's accuracy, where it has been measured."""
    metrics: dict[str, float] = {}
    """All of its task's metrics, likewise."""
    task: str = DEFAULT_TASK
    classes: tuple[int | str, ...]
    clients: dict[str, str]
    empty_clients: tuple[str, ...]
    dropped_replies: list[Dropped]
    requests: list[Request]
    details: dict[str, Any]
    """What is particular to the strategy or the methods in use."""


def metrics(served: dict[str, Any]) -> dict[str, float]:
    """Find the metrics in the ledger's note of the served model. Earlier versions noted only its accuracy."""
    earlier = {} if served.get("accuracy") is None else {"accuracy": served["accuracy"]}
    return dict(served.get("metrics", earlier))


def read(folder: RunFolder) -> Status:
    with folder.database.transaction(write=False):
        served, exclusions = folder.database.fact("served") or {}, folder.exclusions()
        return Status(
            run=folder.config.run,
            strategy=app.name if (app := App.of(folder)) else folder.settings.strategy,
            rounds=served.get("rounds", 0),
            model_sha256=served.get("sha256"),
            accuracy=metrics(served).get("accuracy"),
            metrics=metrics(served),
            task=folder.config.data.task,
            classes=folder.config.data.classes,
            clients=exclusions.states,
            empty_clients=folder.manifest.empty,
            dropped_replies=[record.notes for record in folder.store.all("dropped")],
            requests=exclusions.requests,
            details=served.get("details", {}),
        )
