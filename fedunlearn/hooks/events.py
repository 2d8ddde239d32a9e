"""A run's events. They are read from its ledger, so the loop does no work for them and a crash loses none."""

import json
import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from fedunlearn.storage import receipts
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.request import Request, now

Event = dict[str, Any]
"""JSON, with an `id`, a `type`, the `run`, a `timestamp` and `data`."""
ROUND = "round.completed"
MOST_ROUNDS = 100
"""How many rounds are read in one transaction, which holds off the loop's commits."""
MIN_CLIENTS = 2
"""The loss of a round with fewer would be one client's own."""


@dataclass(frozen=True)
class Cursor:
    """How far a hook has been told: the last round, and the hash of the last receipt."""

    round: int = 0
    receipt: str = receipts.FIRST

    @classmethod
    def latest(cls, folder: RunFolder) -> Self:
        with folder.database.transaction(write=False):
            return cls((folder.database.fact("served") or {}).get("rounds", 0), receipts.head(folder.database))

    @classmethod
    def stored(cls, folder: RunFolder, hook: str) -> Self:
        return cls(**(folder.database.fact(f"{hook} told") or {}))

    def store(self, folder: RunFolder, hook: str) -> None:
        folder.database.set_fact(f"{hook} told", asdict(self))


def after(folder: RunFolder, cursor: Cursor) -> list[tuple[Event, Cursor]]:
    """Read the next events, each with the cursor that follows it: some rounds, or else one request.

    Requests come in the order of their receipts' chain, each after the rounds that were complete when it was applied.
    """
    with folder.database.transaction(write=False):
        latest, run = Cursor.latest(folder), folder.config.run
        waiting = folder.requests.all() if latest.receipt != cursor.receipt else []
        request = next((r for r in waiting if r.signature and r.previous == cursor.receipt), None)
        last = min(latest.round, request.round) if request and request.round is not None else latest.round
        if numbers := range(cursor.round + 1, last + 1)[:MOST_ROUNDS]:
            found = (round_figures(folder, number) for number in numbers)
            return [(_of_round(run, figures), replace(cursor, round=figures["round"])) for figures in found]
    if not request:
        return []
    event = _of_request(run, request)
    return [(event, Cursor(min(cursor.round, latest.round), receipts.digest(event["data"])))]  # a restore drops rounds


def round_figures(folder: RunFolder, number: int) -> dict[str, Any]:
    """Give a round's number, how many clients trained in it, and their mean loss, weighted by their rows."""
    logged = folder.store.get("updates", number)
    cohort = list(logged.notes.values()) if logged else []
    losses = [(rows, loss) for rows, loss, *_ in cohort if rows and loss is not None and math.isfinite(loss)]
    total = sum(rows for rows, _ in losses)
    mean = sum(rows / total * loss for rows, loss in losses) if len(losses) >= MIN_CLIENTS else None
    return {"round": number, "clients": len(cohort) if logged else None, "loss": mean}


def _of_round(run: str, figures: dict[str, Any]) -> Event:
    return {"id": f"{run}-round-{figures['round']}", "type": ROUND, "run": run, "timestamp": now(), "data": figures}


def _of_request(run: str, request: Request) -> Event:
    about = {"id": f"{run}-request-{request.id}", "type": f"request.{request.state}", "run": run}
    return about | {"timestamp": request.finished_at or now(), "data": json.loads(request.model_dump_json())}
