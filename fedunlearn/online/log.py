"""The ring buffer of recent steps, with the snapshots that the trajectory is rebuilt from."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from fedunlearn.core.trajectory import TrainState
from fedunlearn.online.batches import Batch, Id
from fedunlearn.online.storage import Packed, Storage

GRACE = 1
"""A request that is accepted at the edge of the window is served after one more step."""


@dataclass(frozen=True)
class Entry:
    """One step that the optimiser took, with any batches that were skipped on the way to it."""

    step: int
    batches: tuple[Batch, ...]
    gradient: Packed | None
    """Before clipping. None once the whole step has been deleted."""
    storage: Storage
    groups: tuple[dict[str, Any], ...]
    """The learning rate and the other settings of each parameter group."""
    unused: tuple[int, ...]
    """Parameters that had no gradient, which the optimiser skips."""
    max_norm: float | None
    estimated: bool = False
    """The gradient was shifted by a correction, and not computed from the batches."""
    noise: Tensor | None = None
    """Added after the step. A later request must keep it, or it would void the earlier guarantee."""
    edited: bool = False
    """The loop wrote to the gradient after the backward pass, as PyTorch's clipping does even below its limit."""


@dataclass(frozen=True)
class Snapshot:
    point: TrainState
    buffers: Mapping[str, Tensor]

    def to(self, device: torch.device) -> "Snapshot":
        """Step counters stay where the optimiser keeps them."""
        state = {key: t if key.endswith(".step") else t.to(device) for key, t in self.point.optimizer.items()}
        buffers = {name: buffer.to(device) for name, buffer in self.buffers.items()}
        return Snapshot(TrainState(self.point.weights.to(device), state), buffers)

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in (self.point.weights, *self.point.optimizer.values(), *self.buffers.values()))


@dataclass
class StepLog:
    """The last `window` steps can be deleted. Up to `every` more lead to them from a snapshot."""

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
        return Entry(self.step, self.skipped, None, "full", (), (), None)

    def uses(self) -> list[tuple[int, Batch]]:
        return [(entry.step, batch) for entry in (*self.entries, self.tail) for batch in entry.batches]

    @property
    def nbytes(self) -> int:
        parts = [part for entry in self.entries for part in (entry.gradient, entry.noise) if part is not None]
        return sum(part.nbytes for part in parts) + sum(part.nbytes for part in self.snapshots.values())

    def origin(self, step: int) -> int:
        """The last snapshot at or before `step`."""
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

    def rewritten(self, entries: list[Entry], snapshots: Mapping[int, Snapshot]) -> "StepLog":
        """Another log, which ends in `entries`. This one is left as it is, for a rollback."""
        earlier = islice(self.entries, len(self.entries) - len(entries))
        return replace(self, entries=deque([*earlier, *entries]), snapshots={**self.snapshots, **snapshots})
