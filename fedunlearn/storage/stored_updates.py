"""Reading a round's updates, a few clients or one weight at a time."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from fedunlearn.core.layout import Layout, TensorSpec
from fedunlearn.core.tensors import empty
from fedunlearn.storage import quantised

GROUP_VALUES = 2**20
"""The most values that are decoded at once, unless one client has more."""


@dataclass(frozen=True)
class StoredUpdates:
    """One round's updates, in files whose hashes have been checked. It can be sent to a worker."""

    places: Mapping[str, tuple[Path, int]]
    """The file and the row of each client, in the cohort's order."""
    layout: Layout
    device: torch.device
    _open: dict[Path, quantised.Encoded] = field(default_factory=dict, init=False)

    def of(self, client: int, spec: TensorSpec) -> Tensor:
        """Decode one weight of the update at this position, flat."""
        path, row = next(itertools.islice(self.places.values(), client, None))
        return quantised.decode_one(self._tensors(path), row, self.layout, spec, self.device)

    def whole(self, clients: list[int]) -> Tensor:
        """Decode the updates at these positions."""
        names = list(self.places)
        return self.named([names[position] for position in clients])

    def named(self, clients: Sequence[str]) -> Tensor:
        updates, done = empty((len(clients), self.layout.size), self.device), 0
        for path, own in itertools.groupby((self.places[client] for client in clients), lambda place: place[0]):
            rows = [row for _, row in own]
            quantised.decode(self._tensors(path), rows, self.layout, updates[done : (done := done + len(rows))])
        return updates

    def one(self, client: str) -> Tensor:
        return self.named([client])[0]

    def only(self, clients: Collection[str]) -> StoredUpdates:
        """Narrow it to some clients, in the order in which they are stored."""
        return replace(
            self, places={client: self.places[client] for client in sorted(clients, key=self.places.__getitem__)}
        )

    def in_groups(self) -> Iterator[tuple[tuple[str, ...], Tensor]]:
        for clients in itertools.batched(self.places, max(1, GROUP_VALUES // self.layout.size), strict=False):
            yield clients, self.named(clients)

    def _tensors(self, path: Path) -> quantised.Encoded:
        """Map one file at a time, since what has been read of a mapped file counts as memory."""
        if path not in self._open:
            self._open.clear()
            self._open[path] = load_file(path)
        return self._open[path]
