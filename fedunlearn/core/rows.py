"""Rows as a model receives them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedunlearn.core import lazy, seeding


@dataclass(frozen=True)
class Rows:
    x: Tensor | lazy.Lazy
    """`x[:]` is a tensor either way."""
    y: Tensor
    """As the task's loss takes them. A classifier's are positions in the schema's class list."""
    ids: NDArray[np.str_]
    keys: seeding.Keys
    """What a row's draws depend on. It follows from the record id that the row first had, not from its place."""

    def __len__(self) -> int:
        return len(self.x)

    def take(self, rows: NDArray[Any]) -> Rows:
        index = np.flatnonzero(rows) if rows.dtype == bool else rows
        return Rows(lazy.select(self.x, index), self.y[torch.from_numpy(index)], self.ids[rows], self.keys[rows])

    def without(self, keys: seeding.Keys | tuple[()], classes: Collection[int] = ()) -> Rows:
        if not len(keys) and not classes:
            return self
        return self.take(~np.isin(self.keys, keys) & ~self.of_classes(classes))

    def of_classes(self, classes: Collection[int]) -> NDArray[np.bool_]:
        """Mark the rows of these classes. Only a classifier's can be named."""
        return np.isin(self.y.numpy(), list(classes)) if classes else np.zeros(len(self), bool)


def joined(parts: Iterable[Rows]) -> Rows:
    xs, ys, ids, keys = zip(*((part.x, part.y, part.ids, part.keys) for part in parts), strict=True)
    return Rows(lazy.concatenate(xs), torch.cat(ys), np.concatenate(ids), np.concatenate(keys))


def sample(rows: Rows, most: int) -> Rows:
    """Pick the same rows each time, in an order that owes nothing to their classes."""
    return rows.take(seeding.order(rows.keys, "sample")[:most])
