"""What the backends of a simulation share: any number of clients, spread over a few workers."""

import heapq
import statistics
from abc import abstractmethod
from collections.abc import Callable, Sequence

from fedunlearn.core.failures import Failure
from fedunlearn.core.messages import Assignment, Results, Trained
from fedunlearn.errors import FedUnlearnError
from fedunlearn.settings.run_config import RunConfig
from fedunlearn.simulations.backends.worker import TaskBatch, Timed
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.update_writer import UpdateWriter
from fedunlearn.strategies.backend import Backend

STARTUP_SECONDS = 120.0
"""The time that a worker has to start, on top of its clients' own timeouts."""


class WorkerBackend(Backend):
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._seconds: dict[str, float] = {}
        """The least that each client has taken to train."""

    @abstractmethod
    def attempt[T](self, jobs: Sequence[Callable[[], T]], timeout: float | None) -> list[T | None]:
        """Run these jobs on the workers. `None` stands for one whose worker died or ran out of time."""

    def online(self) -> Sequence[str]:
        return self.folder.manifest.clients

    def run(self, config: RunConfig, assignments: Sequence[Assignment]) -> Results:
        return self.run_into(None, config, assignments)

    def run_into(self, writer: UpdateWriter | None, config: RunConfig, assignments: Sequence[Assignment]) -> Results:
        results, found = {}, self.spread(config, assignments, writer)
        for given, timed in zip(assignments, found, strict=True):
            # A worker that dies takes its whole batch with it. Tried alone, only the client at fault is lost.
            result, seconds = timed or self.spread(config, [given], writer)[0] or (Failure("its worker died"), 0)
            if isinstance(result, Trained):
                self._seconds[given.client] = min(seconds, self._seconds.get(given.client, seconds))
            results[given.client] = result
        if writer and None in found:
            writer.delete_strays()
        return results

    def spread(
        self, config: RunConfig, assignments: Sequence[Assignment], writer: UpdateWriter | None
    ) -> list[Timed | None]:
        """Give each worker a batch of about the same length."""
        shares = balance([self._seconds.get(given.client) for given in assignments], self.parallelism())
        destination, found = writer.destination if writer else None, dict[int, Timed]()
        batches = [TaskBatch(self.folder.path, config, [assignments[p] for p in own], destination) for own in shares]
        done = self.attempt(batches, config.settings.timeout * max(map(len, shares)) + STARTUP_SECONDS)
        for share, (timed, written) in ((share, own) for share, own in zip(shares, done, strict=True) if own):
            found |= zip(share, timed, strict=True)
            if writer and written:
                writer.merge(written)
        return [found.get(position) for position in range(len(assignments))]

    def run_jobs[T](self, jobs: Sequence[Callable[[], T]]) -> list[T]:
        results = []
        for job, result in zip(jobs, self.attempt(jobs, None), strict=True):
            if result is None and (result := self.attempt([job], None)[0]) is None:
                raise FedUnlearnError("a worker died twice at the same job. Run this again to go on.")
            results.append(result)
        return results


def balance(seconds: Sequence[float | None], workers: int) -> list[list[int]]:
    """The positions for each worker: the longest jobs first, each to the worker with the least so far.

    >>> balance([1, 1, 5, 1, None], workers=2)
    [[2], [4, 0, 1, 3]]
    """
    usual = statistics.fmean([known for known in seconds if known] or [1.0])
    shares: list[list[int]] = [[] for _ in range(min(workers, len(seconds)))]
    loads = [(0.0, worker) for worker in range(len(shares))]
    for position in sorted(range(len(seconds)), key=lambda position: -(seconds[position] or usual)):
        load, worker = loads[0]
        heapq.heapreplace(loads, (load + (seconds[position] or usual), worker))
        shares[worker].append(position)
    return shares
