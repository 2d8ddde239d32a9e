"""The ring buffer of recent steps, with their packed gradients and the snapshots that lead to them."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Literal

import torch
from torch import Tensor

from fedunlearn.core.trajectory import TrainState
from fedunlearn.online.batches import Batch, Id

Storage = Literal["full", "bfloat16", "int8"]
Buffers = Mapping[str, Tensor]

GRACE = 1
"""A request that is accepted at the edge of the window is served after one more step."""
_BLOCK = 64


@dataclass(frozen=True)
class Packed:
    values: Tensor
    scales: Tensor | None = None

    def unpack(self, like: Tensor) -> Tensor:
        values = self.values.to(like)
        if self.scales is None:
            return values
        roots = values / 127
        return (roots * roots.abs() * self.scales.to(like)).flatten()[: len(like)]

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.scales is None else self.scales.nbytes)


def pack(gradient: Tensor, storage: Storage, device: torch.device) -> Packed:
    """Store a gradient on `device` in the given format.

    `int8` keeps signed square roots: Adam magnifies the small entries, which a linear scale would zero.
    """
    if storage != "int8":
        return Packed(gradient.to(device, torch.bfloat16 if storage == "bfloat16" else None))
    blocks = torch.nn.functional.pad(gradient, (0, -len(gradient) % _BLOCK)).view(-1, _BLOCK)
    sizes = blocks.abs()
    scales = sizes.amax(1, keepdim=True).clamp_(min=torch.finfo(gradient.dtype).tiny)
    roots = sizes.div_(scales).sqrt_().mul_(127).round_().copysign_(blocks)
    return Packed(roots.to(torch.int8).to(device), scales.to(device))


@dataclass(frozen=True)
class Entry:
    """One step that the optimiser took, with any batches that were skipped on the way to it."""

    step: int
    batches: tuple[Batch, ...]
    gradient: Packed | None = None
    """Before clipping. None once the whole step has been deleted."""
    storage: Storage = "full"
    groups: tuple[dict[str, Any], ...] = ()
    """The learning rate and the other settings of each parameter group."""
    unused: tuple[int, ...] = ()
    """Parameters that had no gradient, which the optimiser skips."""
    max_norm: float | None = None
    estimated: bool = False
    """The gradient was shifted by a correction, and not computed from the batches."""
    noise: Tensor | None = None
    """Added after the step. A later request must keep it, or it would void the earlier guarantee."""
    edited: bool = False
    """The loop wrote to the gradient after the backward pass, as PyTorch's clipping does even below its limit."""

    def unpacked(self, like: Tensor) -> Tensor:
        """Unpack the gradient to the type and device of `like`. It is zero where the step was deleted."""
        return torch.zeros_like(like) if self.gradient is None else self.gradient.unpack(like)


@dataclass(frozen=True)
class Snapshot:
    """The weights, the optimiser's state and the buffers at one step."""

    weights: Tensor
    optimizer: Mapping[str, Tensor]
    buffers: Buffers

    @property
    def state(self) -> TrainState:
        return TrainState(self.weights, self.optimizer)

    def to(self, device: torch.device) -> Snapshot:
        """Move it to `device`, except for step counters, which stay where the optimiser keeps them."""
        optimizer = {key: t if key.endswith(".step") else t.to(device) for key, t in self.optimizer.items()}
        return Snapshot(self.weights.to(device), optimizer, {name: b.to(device) for name, b in self.buffers.items()})

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in (self.weights, *self.optimizer.values(), *self.buffers.values()))


@dataclass
class StepLog:
    """The log of recent steps. The last `window` can be deleted. Up to `every` more lead to them from a snapshot."""

    window: int
    every: int
    step: int = 0
    """The number of the next step, counted from 0."""
    entries: deque[Entry] = field(default_factory=deque)
    snapshots: dict[int, Snapshot] = field(default_factory=dict)
    """The state before each step whose number is a multiple of `every`."""
    expired_batches: dict[Id, int] = field(default_factory=dict)
    expired_samples: dict[Id, int] = field(default_factory=dict)
    """The first step that used an id. Without it, a sample of an earlier epoch would be half deleted."""
    skipped: tuple[Batch, ...] = ()
    """Batches that were given up since the last step. The next entry will begin with them."""

    @property
    def tail(self) -> Entry:
        """The skipped batches, as a step that moves no weight."""
        return Entry(self.step, self.skipped)

    def uses(self) -> list[tuple[int, Batch]]:
        return [(entry.step, batch) for entry in (*self.entries, self.tail) for batch in entry.batches]

    @property
    def nbytes(self) -> int:
        parts = [part for entry in self.entries for part in (entry.gradient, entry.noise) if part is not None]
        return sum(part.nbytes for part in parts) + sum(part.nbytes for part in self.snapshots.values())

    def origin(self, step: int) -> int:
        """Give the step of the last snapshot at or before `step`."""
        return step - step % self.every

    def since(self, step: int) -> list[Entry]:
        return list(islice(self.entries, len(self.entries) - (self.step - step), None))

    def append(self, entry: Entry) -> None:
        self.entries.append(entry)
        self.step, self.skipped = self.step + 1, ()
        self.snapshots.pop(self.origin(self.step - self.window - GRACE) - self.every, None)
        # One at a time, so that the allocator hands the same pages to the next gradient.
        if len(self.entries) >= self.window + GRACE + self.every:
            expired = self.entries.popleft()
            for batch in expired.batches:
                self.expired_batches.setdefault(batch.id, expired.step)
                unseen = set(batch.sample_ids).difference(self.expired_samples)
                self.expired_samples.update(dict.fromkeys(unseen, expired.step))

    def rewritten(self, entries: list[Entry], snapshots: Mapping[int, Snapshot]) -> StepLog:
        """Make another log, which ends in `entries`. This one is left as it is, for a rollback."""
        earlier = islice(self.entries, len(self.entries) - len(entries))
        return replace(self, entries=deque([*earlier, *entries]), snapshots={**self.snapshots, **snapshots})
