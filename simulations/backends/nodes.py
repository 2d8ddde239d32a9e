"""The backend of `flwr run`: a worker on each of Flower's simulated nodes, and one message for each batch."""

import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedunlearn.clients.app import read
from fedunlearn.core.failures import Cause, Failure
from fedunlearn.errors import FedUnlearnError
from fedunlearn.flower import wire
from fedunlearn.flower.exchange import exchange
from fedunlearn.simulations.backends.base import STARTUP_SECONDS, WorkerBackend
from fedunlearn.simulations.backends.worker import SIMULATED, TaskBatch, Timed
from fedunlearn.storage.folder import RunFolder

BATCH = "batch"
TASKS = {task.message_type: task for task in SIMULATED}


class NodeBackend(WorkerBackend):
    def __init__(self, folder: RunFolder, grid: Grid) -> None:
        super().__init__(folder)
        self._grid = grid

    def parallelism(self) -> int:
        deadline = time.monotonic() + STARTUP_SECONDS
        while not (nodes := list(self._grid.get_node_ids())):  # they register after the ServerApp has started
            if time.monotonic() > deadline:
                raise FedUnlearnError(f"Flower started no node within {STARTUP_SECONDS:g} s.")
            time.sleep(0.05)
        return len(nodes)

    def attempt[T](self, jobs: Sequence[Callable[[], T]], timeout: float | None) -> list[Any]:
        batches = [job for job in jobs if isinstance(job, TaskBatch)]
        if not batches or not timeout:  # a Flower message carries no code
            return [job() for job in jobs]
        nodes = sorted(self._grid.get_node_ids())
        messages = [Message(_instruction(b), node, f"query.{BATCH}") for b, node in zip(batches, nodes, strict=False)]
        replies = exchange(self._grid, messages, timeout * len(messages))  # the nodes may all share one actor
        return [
            _results(b, r.content) if r and r.has_content() else None for b, r in zip(batches, replies, strict=True)
        ]


def run_batch(message: Message) -> Message:
    """Answer a batch, on a node."""
    parts = _split(message.content)
    given = [read(TASKS[kind], content, client) for (_, client, kind), content in parts]
    timed = TaskBatch(Path(parts[0][0][0]), given[0][0], [assignment for _, assignment in given])()
    replies = [
        ([seconds, str(r), r.cause], RecordDict()) if isinstance(r, Failure) else ([seconds], wire.encode(r))
        for r, seconds in timed
    ]
    return Message(_join(replies), reply_to=message)


def _instruction(batch: TaskBatch) -> RecordDict:
    headers = [[str(batch.run), given.client, given.task.message_type] for given in batch.assignments]
    return _join(list(zip(headers, wire.instructions(batch.config, batch.assignments), strict=True)))


def _results(batch: TaskBatch, reply: RecordDict) -> list[Timed]:
    return [
        (Failure(error[0], Cause(error[1])) if error else wire.decode(content, given.task.reply), seconds)
        for given, ((seconds, *error), content) in zip(batch.assignments, _split(reply), strict=True)
    ]


def _join(parts: Sequence[tuple[Sequence[object], RecordDict]]) -> RecordDict:
    """Put many contents, each with a header, into one. Records that they share are sent once."""
    records = {str(id(record)): record for _, content in parts for record in content.values()}
    index = [(header, {name: str(id(record)) for name, record in content.items()}) for header, content in parts]
    return RecordDict(records | {"index": wire.text_record(json.dumps(index))})


def _split(joined: RecordDict) -> list[tuple[list[Any], RecordDict]]:
    index = json.loads(wire.text(joined, "index"))
    return [(header, RecordDict({name: joined[key] for name, key in keys.items()})) for header, keys in index]
