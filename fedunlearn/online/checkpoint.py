"""A cleaner's state as dicts, lists and tensors, which `torch.load` reads with `weights_only=True`."""

from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fedunlearn.errors import Refused
from fedunlearn.online.audit import Audit
from fedunlearn.online.batches import Batch
from fedunlearn.online.log import Entry, Packed, Snapshot, StepLog
from fedunlearn.online.requests import DeleteRequest
from fedunlearn.online.training import Training

FORMAT = 1


def encode(
    training: Training, log: StepLog, audits: list[Audit], requests: list[DeleteRequest], registered: int
) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "layout": _layout(training, log),
        "step": log.step,
        "entries": [_encode_entry(entry) for entry in log.entries],
        "snapshots": {step: (s.weights, s.optimizer, s.buffers) for step, s in log.snapshots.items()},
        "expired": (dict(log.expired_batches), dict(log.expired_samples)),
        "skipped": [dict(vars(batch)) for batch in log.skipped],
        "audits": [dict(vars(audit)) for audit in audits],
        "requests": [dict(vars(request)) for request in requests],
        "registered": registered,
    }


def decode(state: Mapping[str, Any], training: Training, like: StepLog) -> tuple[StepLog, list[Audit]]:
    """Read the log and the audit records from a state, which must have been saved with the same layout."""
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
    entries = deque(map(_decode_entry, state["entries"]))
    snapshots = {step: Snapshot(*parts) for step, parts in state["snapshots"].items()}
    batches, samples = state["expired"]
    skipped = tuple(Batch(**batch) for batch in state.get("skipped", ()))
    log = StepLog(like.window, like.every, state["step"], entries, snapshots, dict(batches), dict(samples), skipped)
    return log, [Audit(**audit) for audit in state["audits"]]


def _encode_entry(entry: Entry) -> dict[str, Any]:
    batches = [dict(vars(batch)) for batch in entry.batches]
    return vars(entry) | {"batches": batches, "gradient": entry.gradient and dict(vars(entry.gradient))}


def _decode_entry(saved: dict[str, Any]) -> Entry:
    batches = tuple(Batch(**batch) for batch in saved["batches"])
    return replace(Entry(**saved), batches=batches, gradient=saved["gradient"] and Packed(**saved["gradient"]))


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
