"""Counting the bytes that pass between the server and its clients."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from flwr.app import Message

from fedunlearn.ledger.folder import RunFolder
from simulations.engines.local import local_grid
from strategies.grid import ClientGrid


class Metered(ClientGrid):
    """An in-process engine. Only arrays are counted."""

    bytes = 0

    @contextmanager
    def __call__(self, folder: RunFolder) -> Iterator[ClientGrid]:
        with local_grid(folder) as self._grid:
            yield self

    def online(self) -> Iterable[str]:
        return self._grid.online()

    def deliver(self, messages: Sequence[tuple[str, Message]], timeout: float | None) -> list[Message]:
        replies = list(self._grid.deliver(messages, timeout))
        contents = (m.content for m in (*replies, *(message for _, message in messages)) if m.has_content())
        self.bytes += sum(record.count_bytes() for content in contents for record in content.array_records.values())
        return replies
