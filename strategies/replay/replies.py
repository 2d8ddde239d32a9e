"""A wrapped client's train reply as an update to the model and the rest, and a round's exchange as the log keeps it."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, Message, RecordDict
from torch import Tensor

from fedunlearn.core.failures import Failure
from fedunlearn.core.layout import Layout
from fedunlearn.core.limits import MAX_ROWS
from fedunlearn.core.tensors import finite
from fedunlearn.core.trajectory import ClientStats
from fedunlearn.core.whole_state import span_of
from fedunlearn.flower.records import float32_view, from_json, tensor_of, to_json
from fedunlearn.storage.rounds import RoundLog

Records = dict[str, Any]
"""A message's records as JSON. An array that is part of the update stands as the name of its type."""
ROWS_PER_WEIGHT = 1000
"""Work is counted in whole rows, so a fractional weight is scaled by this."""


@dataclass
class Exchange:
    """What each client was sent besides the model, and what it answered besides its update, in the order it came."""

    sent: dict[str, Records] = field(default_factory=dict)
    answered: dict[str, Records | None] = field(default_factory=dict)
    """`None` stands for an error."""

    @classmethod
    def logged(cls, log: RoundLog, number: int, weight_key: str) -> Self:
        """Read a round's exchange. Format 1 kept none, and its replies were one model and one count each."""
        if data := log.exchange(number):
            return cls(**json.loads(data))
        arrays = {"arrays": {spec.names[0]: spec.dtype for spec in log.layout.spans}}
        cohort = log.cohort(number).items()
        return cls({}, {c: {"arrays": arrays, "metrics": {"metrics": {weight_key: stats.rows}}} for c, stats in cohort})

    def to_bytes(self) -> bytes:
        return json.dumps(vars(self)).encode()


def settings_of(message: Message) -> Records:
    """Give what a message holds besides arrays."""
    return {name: to_json(record) for name, record in message.content.items() if not isinstance(record, ArrayRecord)}


@dataclass(frozen=True)
class Reply:
    update: Tensor
    rest: Records
    stats: ClientStats
    is_weights: bool
    """Whether its arrays are the model's weights after training, and nothing else."""


def split(
    content: RecordDict, start: Mapping[str, Tensor], layout: Layout, weight_key: str, out: Tensor | None = None
) -> Reply:
    """Take a reply apart, or raise a `Failure` where it would make the model not finite. The update goes into `out`."""
    update, rest = torch.empty(layout.size) if out is None else out, dict[str, Any]()
    left, others, excess = dict(layout.by_name), False, 0.0
    for key, record in content.items():
        if not isinstance(record, ArrayRecord):
            rest[key] = to_json(record)
            continue
        rest[key] = {"arrays": (described := dict[str, Any]())}
        for name, array in record.items():
            old = start.get(name) if name in left else None
            span = None if old is None else span_of(name, old, layout)
            if old is None or not span or not (found := _subtract(array, old, update[span], name)):
                described[name], others = to_json(array), others or (new := tensor_of(array)) is None or new.numel() > 0
                continue
            described[name], squares, moved = found
            excess += moved - 4 * squares  # gradients and differences lie nearer to zero than to the weights
            del left[name]
    for spec in left.values():
        update[layout.spans[spec]] = 0
    return Reply(update, rest, _stats(content, weight_key), not others and excess <= 0)


def join(rest: Records, update: Tensor, start: Mapping[str, Tensor], layout: Layout) -> RecordDict:
    """Put a reply together again, for the model `start`."""

    def array(name: str, described: Any) -> Array:
        if not isinstance(described, str):
            return from_json(described)  # type: ignore[no-any-return]
        old, dtype = start[name], getattr(torch, described)
        change = update[layout.spans[layout.by_name[name]]].view(old.shape)
        new = old + change if old.dtype == torch.float32 else old.double() + change
        return Array((new if dtype.is_floating_point else new.round()).to(dtype).numpy())

    def record(kept: Any) -> Any:
        return ArrayRecord({n: array(n, a) for n, a in kept["arrays"].items()}) if "arrays" in kept else from_json(kept)

    return RecordDict({key: record(kept) for key, kept in rest.items()})


def _subtract(array: Array, old: Tensor, out: Tensor, name: str) -> tuple[str, float, float] | None:
    """Write an array less `old` into `out`, if their shapes agree. Give its type, and the sums of squares of both."""
    if old.dtype == torch.float32 and (view := float32_view(array)) is not None and view.shape == old.shape:
        with np.errstate(all="ignore"):
            values, change = view.ravel(), np.subtract(view.ravel(), old.numpy().ravel(), out=out.numpy())
            if math.isfinite(moved := float(np.einsum("i,i", change, change))):
                return "float32", float(np.einsum("i,i", values, values)), moved
    if (new := tensor_of(array)) is None or new.shape != old.shape:
        return None
    same = new.double() == old.double()  # an infinity that the model already has, such as a mask's, is no change
    if not finite(out.copy_((new.double() - old.double()).masked_fill(same, 0).reshape(-1))):
        raise Failure(f"{name}: not finite")
    squares = new.double().nan_to_num(0, 0, 0).square().sum(), out.double().square().sum()
    return str(new.dtype).removeprefix("torch."), float(squares[0]), float(squares[1])


def _stats(content: RecordDict, weight_key: str) -> ClientStats:
    records: Iterable[Any] = (*content.metric_records.values(), *content.config_records.values())
    figures = {n: v for record in records for n, v in record.items() if isinstance(v, int | float) and math.isfinite(v)}
    weight = figures.get(weight_key, 1)
    rows = weight if isinstance(weight, int) else round(ROWS_PER_WEIGHT * weight)
    loss = next((float(value) for name, value in figures.items() if "loss" in name.lower()), None)
    return ClientStats(min(max(1, int(rows)), MAX_ROWS), loss)
