"""The local engine: in this process, and on all cores once the work has proved large enough."""

import platform
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from flwr.clientapp import ClientApp

from fedunlearn import compute
from fedunlearn.ledger.folder import RunFolder
from simulations.engines.forks import Forks, keep_freed_memory
from simulations.engines.packed import Pack, PackedGrid
from simulations.engines.packs import Item
from simulations.engines.worker import Worker
from strategies.sampling import cohort_size

WORTH_FORKING = 0.3
"""Seconds of clients' work."""
LOADING = 1.0
"""How much of the first client's time is put down to loading the data and the model."""


@dataclass(frozen=True)
class InProcess:
    worker: Worker

    def count(self) -> int:
        return 1

    def run(self, packs: Sequence[Pack], timeout: float) -> list[Pack | None]:
        return [self.worker.run(pack) for pack in packs]


class LocalGrid(PackedGrid):
    def __init__(self, folder: RunFolder, worker: Worker, cleanup: ExitStack) -> None:
        super().__init__(folder, InProcess(worker))
        self._worker, self._cleanup = worker, cleanup
        self._watching = platform.libc_ver()[0] == "glibc" and folder.settings.device != "cuda"
        self._spent: list[float] = []

    def _run_all(self, items: Pack, timeout: float) -> list[Item | None]:
        answers: list[Item | None] = []
        while self._watching and len(answers) < len(items):
            started = time.perf_counter()
            answers += super()._run_all([items[len(answers)]], timeout)
            self._spent.append(max(0.0, time.perf_counter() - started - (0 if self._spent else LOADING)))
            if sum(self._spent) > WORTH_FORKING:
                self._fork()
        return answers + super()._run_all(items[len(answers) :], timeout)

    def _fork(self) -> None:
        settings, roster = self._folder.settings, len(self._folder.manifest.clients)
        count = min(settings.workers or compute.cores() // settings.threads, cohort_size(roster, settings.fraction))
        self._watching = False
        keep_freed_memory()
        if count > 1:
            self._workers = self._cleanup.enter_context(closing(Forks(self._worker, count)))


@contextmanager
def local_grid(folder: RunFolder, client_app: ClientApp | None = None) -> Iterator[PackedGrid]:
    """A ClientApp of the caller's own stays in this process."""
    with closing(Worker(client_app)) as worker, ExitStack() as cleanup:
        yield PackedGrid(folder, InProcess(worker)) if client_app else LocalGrid(folder, worker, cleanup)
