"""The in-process engine."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

from flwr.app import RecordDict
from flwr.clientapp import ClientApp

from fedunlearn.ledger.folder import RunFolder
from simulations.engines.packed import PackedGrid
from simulations.engines.worker import Worker


@dataclass(frozen=True)
class InProcess:
    worker: Worker

    def count(self) -> int:
        return 1

    def run(self, packs: Sequence[RecordDict], timeout: float) -> list[RecordDict | None]:
        return [self.worker.run(packed) for packed in packs]


@contextmanager
def local_grid(folder: RunFolder, client_app: ClientApp | None = None) -> Iterator[PackedGrid]:
    with closing(Worker(client_app)) as worker:
        yield PackedGrid(folder, InProcess(worker))
