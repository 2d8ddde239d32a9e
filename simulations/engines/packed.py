"""The grid of a simulation: any number of clients, packed into one message for each worker."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from flwr.app import Error, Message, RecordDict
from flwr.common.constant import ErrorCode

from fedunlearn.ledger.folder import RunFolder, site_folder
from simulations.engines.packs import Item, pack, unpack
from strategies.grid import ClientGrid

STARTUP_SECONDS = 120.0
"""Allowed on top of the clients' own timeouts, for a worker to start."""


class Workers(Protocol):
    def count(self) -> int: ...

    def run(self, packs: Sequence[RecordDict], timeout: float) -> list[RecordDict | None]:
        """Give the i-th pack to the i-th worker. `None` stands for one that died or ran out of time."""


class PackedGrid(ClientGrid):
    def __init__(self, folder: RunFolder, workers: Workers) -> None:
        super().__init__()
        self._folder, self._workers = folder, workers

    def online(self) -> Sequence[str]:
        return self._folder.manifest.clients

    def deliver(self, messages: Sequence[tuple[str, Message]], timeout: float | None) -> Iterator[Message]:
        timeout = timeout or self._folder.settings.timeout
        items = [
            Item(
                {
                    "client": client,
                    "type": message.metadata.message_type,
                    "state": str(site_folder(self._folder.path, client)),
                    "timeout": str(timeout),
                },
                message.content,
            )
            for client, message in messages
        ]
        for (_, message), item, answer in zip(messages, items, self._run_all(items, timeout), strict=True):
            # A worker that dies takes its whole pack with it. Tried alone, only the client at fault is lost.
            answer = answer or self._run_all([item], timeout)[0] or Item({"error": "its worker died"})
            if "error" in answer.header:
                yield Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, answer.header["error"]), reply_to=message)
            else:
                yield Message(answer.content, reply_to=message)

    def _run_all(self, items: Sequence[Item], timeout: float) -> list[Item | None]:
        if not items:
            return []
        count = min(self._workers.count(), len(items))
        shares = [items[worker::count] for worker in range(count)]
        answers: list[Item | None] = [None] * len(items)
        results = self._workers.run([pack(share) for share in shares], timeout * len(shares[0]) + STARTUP_SECONDS)
        for worker, result in enumerate(results):
            if result is not None:
                answers[worker::count] = unpack(result)
        return answers
