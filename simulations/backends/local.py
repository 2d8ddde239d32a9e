"""The local backend: in this process, and on all cores once the work has proved large enough."""

import multiprocessing
import sys
import time
from collections.abc import Callable, Sequence
from typing import Self

from fedunlearn.core.messages import Assignment, RunFunction
from fedunlearn.settings.run_config import RunConfig
from fedunlearn.simulations.backends.base import WorkerBackend
from fedunlearn.simulations.backends.pool import WorkerPool
from fedunlearn.simulations.backends.worker import TaskBatch, Timed, Worker
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.update_writer import UpdateWriter
from fedunlearn.strategies.sampling import cohort_size
from fedunlearn.system import compute
from fedunlearn.system.background import has_other_threads

WORTH_A_POOL, WORTH_NEW_INTERPRETERS = 0.3, 4.0
"""The seconds of work after which a pool is started: by forking, and where that is not safe."""
LOADING = 1.0
"""How much of the first client's time is put down to loading the data and the model."""


class LocalBackend(WorkerBackend):
    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder)
        settings, cohort = folder.settings, cohort_size(len(folder.manifest.clients), folder.settings.fraction)
        self._most = cohort if sys.platform == "linux" and settings.device != "cuda" else 1
        self._most = 1 if multiprocessing.current_process().daemon else self._most  # it may have no children
        self._worker, self._spent, self._loading, self._count = Worker(), 0.0, LOADING, 0
        self._pool: WorkerPool | None = None
        self._stint = 1
        """How many tasks this process does before it looks again whether a pool should take over."""
        self._pooled = False
        """Whether work has moved to the pool. It never moves back, where a client's crash would be the server's."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.close()

    def parallelism(self) -> int:
        settings = self.folder.settings
        self._count = self._count or max(1, min(settings.workers or compute.cores() // settings.threads, self._most))
        worth_it = self._pooled or self._spent > WORTH_NEW_INTERPRETERS or not has_other_threads()
        if self._count > 1 and not self._pool and worth_it:
            self._pool = WorkerPool(self._worker, self._count, self.folder.config)
        return self._count

    def spread(
        self, config: RunConfig, assignments: Sequence[Assignment], writer: UpdateWriter | None
    ) -> list[Timed | None]:
        results: list[Timed | None] = []
        # A rival's function may be in no file that a new interpreter could import.
        while (rest := assignments[len(results) :]) and (not self._in_pool() or isinstance(rest[0].task, RunFunction)):
            some = rest if self._count == 1 else rest[: self._stint]
            results += (done := self._worker.run(TaskBatch(self.folder.path, config, some), writer))
            seconds = sum(seconds for _, seconds in done)
            self._stint = max(1, min(2 * self._stint, int(WORTH_A_POOL * len(some) / max(seconds, 1e-6))))
            if self._count != 1 and not self._pool:
                self._spent, self._loading = self._spent + max(0.0, seconds - self._loading), 0.0
                if self._spent > WORTH_A_POOL:
                    self.parallelism()
        return results + (super().spread(config, rest, writer) if rest else [])

    def attempt[T](self, jobs: Sequence[Callable[[], T]], timeout: float | None) -> list[T | None]:
        if not self._in_pool():
            started, done = time.monotonic(), [job() for job in jobs]
            self._spent, self._loading = self._spent + time.monotonic() - started, 0.0
            return list(done)
        self.parallelism()
        assert self._pool
        results = self._pool.attempt(jobs, timeout)
        if any(result is None for result in results):
            self.__exit__()
        return results

    def _in_pool(self) -> bool:
        self._pooled = self._pooled or bool(self._pool and self._pool.ready)
        return self._pooled
