"""A cleaner's state as dicts, lists and tensors, which `torch.load` reads with `weights_only=True`."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fedunlearn.core.trajectory import TrainState
from fedunlearn.errors import Refused
from fedunlearn.online.audit import Audit
from fedunlearn.online.batches import Batch
from fedunlearn.online.log import Entry, Snapshot, StepLog
from fedunlearn.online.requests import DeleteRequest
from fedunlearn.online.storage import Packed
from fedunlearn.online.training import Training

FORMAT = 1


@dataclass(frozen=True)
class Saved:
    log: StepLog
    audits: list[Audit]
    requests: list[DeleteRequest]
    registered: int


def encode(saved: Saved, training: Training) -> dict[str, Any]:
    log = saved.log
    entries = [
        vars(entry)
        | {
            "batches": [dict(vars(b)) for b in entry.batches],
            "gradient": entry.gradient and dict(vars(entry.gradient)),
        }
        for entry in log.entries
    ]
    return {
        "format": FORMAT,
        "layout": _layout(training, log),
        "step": log.step,
        "entries": entries,
        "snapshots": {step: (s.point.weights, s.point.optimizer, s.buffers) for step, s in log.snapshots.items()},
        "expired": (dict(log.expired_batches), dict(log.expired_samples)),
        "skipped": [dict(vars(batch)) for batch in log.skipped],
        "audits": [dict(vars(audit)) for audit in saved.audits],
        "requests": [dict(vars(request)) for request in saved.requests],
        "registered": saved.registered,
    }


def decode(state: Mapping[str, Any], training: Training, like: StepLog) -> Saved:
    if state.get("format") != FORMAT:
        raise Refused(
            f"This is not an LMCleaner state of format {FORMAT}: its format is {state.get('format')}. "
            "Load it with the version of FedUnlearn that saved it."
        )
    for key, value in _layout(training, like).items():
        if state["layout"][key] != value:
            raise Refused(
                f"The state was saved with {key} = {state['layout'][key]!s:.200}, not {value!s:.200}. "
                "Build the model, the optimiser and the cleaner as they were then."
            )
    entries = deque(
        Entry(
            **entry
            | {
                "batches": tuple(Batch(**batch) for batch in entry["batches"]),
                "gradient": entry["gradient"] and Packed(**entry["gradient"]),
            }
        )
        for entry in state["entries"]
    )
    snapshots = {step: Snapshot(TrainState(w, s), buffers) for step, (w, s, buffers) in state["snapshots"].items()}
    batches, samples = state["expired"]
    skipped = tuple(Batch(**batch) for batch in state.get("skipped", ()))
    return Saved(
        StepLog(like.window, like.every, state["step"], entries, snapshots, dict(batches), dict(samples), skipped),
        [Audit(**audit) for audit in state["audits"]],
        [DeleteRequest(**request) for request in state["requests"]],
        state["registered"],
    )


def _layout(training: Training, log: StepLog) -> dict[str, Any]:
    return {
        "window": log.window,
        "snapshot_every": log.every,
        "optimiser": type(training.optimizer).__name__,
        "ranks": training.ranks.size,
        "rank": training.ranks.rank,
        "parameters": [(name, tuple(shape)) for name, shape in zip(training.names, training.shapes, strict=True)],
        "groups": training.groups,
    }
