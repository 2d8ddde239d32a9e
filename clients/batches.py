"""The batches of a client's round."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fedunlearn.clients.site import Site
from fedunlearn.core import lazy, seeding
from fedunlearn.core.rows import Rows
from fedunlearn.system import compute


@dataclass(frozen=True)
class Batches:
    """A client's batches. Each pass is the next epoch, whose order and augmentation depend on seed, round and client.

    Batches are of near-equal size, so that no round ends on a full step from a handful of rows.
    """

    site: Site
    rows: Rows
    round: int
    _epochs: Iterator[int] = field(default_factory=itertools.count)

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / self.site.settings.local.batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        device = compute.device(self.site.settings)
        for x, y, _ in self.epoch(next(self._epochs)):
            self.site.check_time()
            yield x.to(device), y.to(device)

    def epoch(self, number: int, padded: int = 0) -> Iterator[tuple[Tensor, Tensor, int]]:
        """Yield each batch on the CPU, with its number of rows. Its last row is repeated to make it `padded` long."""
        rows, seed, when = self.rows, self.site.settings.batch_seed, (self.round, self.site.id, number)
        order, (size, longer), end = seeding.order(rows.keys, seed, "shuffle", *when), divmod(len(rows), len(self)), 0
        for count in (size + (place < longer) for place in range(len(self))):
            own = order[end : (end := end + count)]
            batch = torch.from_numpy(own if count >= padded else own.take(np.arange(padded), mode="clip"))
            yield lazy.batch(rows.x, batch, rows.keys, seed, *when), rows.y.index_select(0, batch), count
