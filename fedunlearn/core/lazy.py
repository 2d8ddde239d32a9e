"""Inputs that are read a batch at a time, because they are large or are augmented anew in each epoch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedunlearn.core import seeding

Positions = NDArray[np.intp]


@dataclass(frozen=True)
class Lazy:
    """Stands in for a tensor of rows. Indexing or splitting it reads rows, which come out the same each time."""

    read: Callable[[Positions, seeding.Keys | None], Tensor]
    """Reads a source's rows at these positions. Given a seed for each, it augments them under those seeds."""
    positions: Positions
    nbytes = 0
    """It keeps no values in memory."""

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, rows: slice | NDArray[Any]) -> Tensor:
        return self.read(self.positions[rows], None)

    def split(self, size: int) -> Iterator[Tensor]:
        return (self[start : start + size] for start in range(0, max(len(self), 1), size))


def select(x: Tensor | Lazy, rows: Positions) -> Tensor | Lazy:
    """Narrow inputs to some rows, without reading any."""
    if isinstance(x, Lazy):
        return replace(x, positions=x.positions[rows])
    return x.index_select(0, torch.from_numpy(rows).to(x.device))


def batch(x: Tensor | Lazy, rows: Tensor, keys: seeding.Keys, *names: str | int) -> Tensor:
    """Read rows to train on. A row's augmentation depends on its key and on `names`, and on no other row."""
    if isinstance(x, Tensor):
        return x.index_select(0, rows)
    index = rows.cpu().numpy()
    return x.read(x.positions[index], seeding.mix(keys[index] + np.uint64(seeding.seed_for("augment", *names))))


def concatenate(parts: Sequence[Tensor | Lazy]) -> Tensor | Lazy:
    """Join inputs, without reading any. The result is not augmented."""
    if len(tensors := [part for part in parts if isinstance(part, Tensor)]) == len(parts):
        return torch.cat(tensors)
    return Lazy(partial(_read_parts, parts), np.arange(sum(map(len, parts))))


def read_through(*inputs: Tensor | Lazy) -> None:
    """Read each row once and keep none, so that a bad one is refused now."""
    for _ in (rows for x in inputs if isinstance(x, Lazy) for rows in x.split(64)):
        pass


def _read_parts(parts: Sequence[Tensor | Lazy], rows: Positions, _: seeding.Keys | None) -> Tensor:
    starts = np.cumsum([0, *map(len, parts)])
    owners = np.searchsorted(starts, rows, side="right") - 1
    found = [parts[owner][rows[owners == owner] - starts[owner]] for owner in np.unique(owners).tolist()]
    return torch.cat(found)[np.argsort(np.argsort(owners, kind="stable"))] if found else parts[0][:0]
