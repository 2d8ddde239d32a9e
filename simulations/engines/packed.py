"""The grid of a simulation: any number of clients, dealt out to a few workers."""

import heapq
import statistics
from collections.abc import Iterator, Sequence
from typing import Protocol

from flwr.app import Error, Message
from flwr.common.constant import ErrorCode

from fedunlearn.ledger.folder import RunFolder, site_folder
from simulations.engines.packs import Item, failure
from strategies.grid import ClientGrid

STARTUP_SECONDS = 120.0
"""Allowed on top of the clients' own timeouts, for a worker to start."""

Pack = Sequence[Item]


class Workers(Protocol):
    def count(self) -> int: ...

    def run(self, packs: Sequence[Pack], timeout: float) -> list[Pack | None]:
        """Give the i-th pack to the i-th worker. `None` stands for one that died or ran out of time."""


class PackedGrid(ClientGrid):
    def __init__(self, folder: RunFolder, workers: Workers) -> None:
        super().__init__()
        self._folder, self._workers = folder, workers
        self._sites: dict[str, str] = {}
        self._seconds: dict[str, float] = {}
        """The least that each client has taken to train."""

    def online(self) -> Sequence[str]:
        return self._folder.manifest.clients

    def deliver(self, messages: Sequence[tuple[str, Message]], timeout: float | None) -> Iterator[Message]:
        timeout = timeout or self._folder.settings.timeout
        items = [self._item(client, message, timeout) for client, message in messages]
        for (_, message), item, answer in zip(messages, items, self._run_all(items, timeout), strict=True):
            # A worker that dies takes its whole pack with it. Tried alone, only the client at fault is lost.
            answer = answer or self._run_all([item], timeout)[0] or failure(ErrorCode.UNKNOWN, "its worker died")
            if "error" in answer.header:
                yield Message(Error(int(answer.header["code"]), answer.header["error"]), reply_to=message)
                continue
            if item.header["type"] == "train":
                client, seconds = item.header["client"], float(answer.header["seconds"])
                self._seconds[client] = min(seconds, self._seconds.get(client, seconds))
            yield Message(answer.content, reply_to=message)

    def _item(self, client: str, message: Message, timeout: float) -> Item:
        if client not in self._sites:
            self._sites[client] = str(site_folder(self._folder.path, client))
        header = {"client": client, "type": message.metadata.message_type, "state": self._sites[client]}
        return Item(header | {"timeout": str(timeout)}, message.content)

    def _run_all(self, items: Pack, timeout: float) -> list[Item | None]:
        if not items:
            return []
        hands = deal([self._seconds.get(item.header["client"]) for item in items], self._workers.count())
        packs = [[items[position] for position in hand] for hand in hands]
        results = self._workers.run(packs, timeout * max(map(len, hands)) + STARTUP_SECONDS)
        answers = {
            p: a for hand, pack in zip(hands, results, strict=True) for p, a in zip(hand, pack or (), strict=False)
        }
        return [answers.get(position) for position in range(len(items))]


def deal(seconds: Sequence[float | None], workers: int) -> list[list[int]]:
    """The positions for each worker: the longest jobs first, each to the worker with the least so far.

    >>> deal([1, 1, 5, 1, None], workers=2)
    [[2], [4, 0, 1, 3]]
    """
    usual = statistics.fmean([known for known in seconds if known] or [1.0])
    hands: list[list[int]] = [[] for _ in range(min(workers, len(seconds)))]
    loads = [(0.0, worker) for worker in range(len(hands))]
    for position in sorted(range(len(seconds)), key=lambda position: -(seconds[position] or usual)):
        load, worker = loads[0]
        heapq.heapreplace(loads, (load + (seconds[position] or usual), worker))
        hands[worker].append(position)
    return hands
