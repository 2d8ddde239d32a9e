"""Pooling and sampling rows to measure on."""

from collections.abc import Iterable

import numpy as np
import torch

from fedunlearn import draws
from fedunlearn.data.rows import Rows


def joined(parts: Iterable[Rows]) -> Rows:
    xs, ys, ids = zip(*((part.x, part.y, part.ids) for part in parts), strict=True)
    return Rows(torch.cat(xs), torch.cat(ys), np.concatenate(ids))


def sample(rows: Rows, most: int) -> Rows:
    """The same rows each time, in an order that owes nothing to their classes."""
    return rows.take(draws.order(rows.keys, "sample")[:most])
