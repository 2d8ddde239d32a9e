"""Summing a round's updates and writing them to the store as they come, in whichever process has them."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from fedunlearn.core.messages import Body
from fedunlearn.core.update_sum import UpdateSum
from fedunlearn.storage import disk
from fedunlearn.storage.quantised import Encoder

PART_BYTES = 2**26
"""The most that is held before it is written, unless one client has more."""


@dataclass(frozen=True)
class Part:
    """A file with some clients' updates. It has not been synced, and counts for nothing until the ledger names it."""

    clients: tuple[str, ...]
    file: str
    sha256: str


class Written(Body):
    """What is left in memory of some clients' updates."""

    clients: frozenset[str]
    parts: tuple[Part, ...]
    values: Tensor
    rows: int
    """With `values`, their `UpdateSum`."""


@dataclass(frozen=True)
class Destination:
    """Where and how a round's updates are written. It can be sent to a worker."""

    folder: Path
    encoder: Encoder
    prefix: str
    """The start of its files' names, which no other destination has."""


class UpdateWriter:
    def __init__(self, destination: Destination, most: int) -> None:
        """Get ready for at most `most` clients."""
        self.destination, self._encoder, self._most = destination, destination.encoder, most
        self._restart()

    def add(self, clients: Sequence[str], rows: Sequence[int], updates: Tensor) -> None:
        updates = updates.to(self._encoder.device)
        self._sum.add(updates, rows)
        self.clients.update(clients)
        while clients and self._encoder.precision != "none":
            if not self._held:
                self._room = max(1, min(self._most, PART_BYTES // self._encoder.client_bytes))
                self._buffer = self._encoder.allocate(self._room)
            count = min(len(clients), self._room - (first := len(self._held)))
            into = {name: tensor[first : first + count] for name, tensor in self._buffer.items()}
            self._encoder.encode(updates[:count], clients[:count], into)
            self._held += clients[:count]
            clients, updates = clients[count:], updates[count:]
            if len(self._held) == self._room:
                self._write()

    def merge(self, other: Written) -> None:
        self._sum.merge(other.values, other.rows)
        self.clients.update(other.clients)
        self._parts += other.parts

    def close(self) -> Written:
        self._write()
        return Written(clients=self.clients, parts=self._parts, values=self._sum.values, rows=self._sum.rows)

    def discard(self) -> None:
        """Delete all that has been written, and start again."""
        self._restart()
        self.delete_strays()

    def delete_strays(self) -> None:
        """Delete the files of workers whose result never came."""
        known = {part.file for part in self._parts}
        for path in self.destination.folder.glob(f"{self.destination.prefix}*"):
            if path.name not in known:
                path.unlink()

    def _restart(self) -> None:
        self._sum = UpdateSum(self._encoder.layout.size, self._encoder.device)
        self.clients, self._parts, self._held, self._buffer = set[str](), list[Part](), list[str](), dict[str, Tensor]()

    def _write(self) -> None:
        if self._held:
            path = self.destination.folder / f"{self.destination.prefix}{secrets.token_hex(4)}.safetensors"
            disk.write_tensors(path, {name: tensor[: len(self._held)] for name, tensor in self._buffer.items()})
            self._parts.append(Part(tuple(self._held), path.name, disk.sha256(path)))
            self._held, self._buffer = [], {}
