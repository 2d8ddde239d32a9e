"""One worker: it does each task of a batch in turn."""

import itertools
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from fedunlearn.clients.handlers import HANDLERS, Handlers, handle
from fedunlearn.clients.site import ModelCache, Site
from fedunlearn.core.failures import Failure
from fedunlearn.core.messages import Assignment, Body, RunFunction
from fedunlearn.methods.target_rows import RunOnTarget
from fedunlearn.settings.run_config import RunConfig
from fedunlearn.simulations import leaver
from fedunlearn.simulations.data_cache import DataCache
from fedunlearn.storage.folder import site_folder
from fedunlearn.system import compute

SIMULATED: Handlers = {**HANDLERS, RunFunction: leaver.run_function, RunOnTarget: leaver.run_function}
Timed = tuple[Body | Failure, float]
"""A task's result, and the seconds that it took."""


@dataclass(frozen=True)
class TaskBatch:
    """Tasks for one worker. Calling it runs them on the worker of the process that it is in."""

    run: Path
    config: RunConfig
    assignments: Sequence[Assignment]

    def __call__(self) -> list[Timed]:
        return process_worker().run(self)


@dataclass
class BatchRun:
    """The progress of one thread through a batch."""

    results: list[Timed] = field(default_factory=list)
    since: float = field(default_factory=time.monotonic)
    """When the task in hand was started."""
    abandoned: bool = False
    interruption: BaseException | None = None


class Worker:
    """Keeps clients' rows and a model. Tasks run on a thread of their own, so one that hangs can be left behind."""

    def __init__(self) -> None:
        self.data, self.models = DataCache(), ModelCache()

    def run(self, batch: TaskBatch) -> list[Timed]:
        results: list[Timed] = []
        while len(results) < len(batch.assignments):
            results += self._until_one_hangs(replace(batch, assignments=batch.assignments[len(results) :]))
        return results

    def answer(self, run: Path, config: RunConfig, given: Assignment) -> Body:
        state = site_folder(run, given.client)
        with compute.reproducible(config.settings):
            data = self.data.get(config, given.client, state, given.omitted)
            return handle(Site(given.client, config, data, given.omitted, state, self.models), given.task, SIMULATED)

    def _until_one_hangs(self, batch: TaskBatch) -> list[Timed]:
        progress, timeout = BatchRun(), batch.config.settings.timeout
        thread = threading.Thread(target=self._work, args=(batch, progress), name="simulated clients", daemon=True)
        thread.start()
        try:
            while thread.is_alive():
                results = progress.results.copy()
                if (left := progress.since + timeout - time.monotonic()) <= 0 and len(results) < len(batch.assignments):
                    self.models = ModelCache()  # the thread keeps its model
                    return [*results, (Failure(f"no reply within the timeout of {timeout:g} s"), timeout)]
                thread.join(left)
        finally:
            progress.abandoned = True
        if progress.interruption:
            raise progress.interruption
        return progress.results

    def _work(self, batch: TaskBatch, progress: BatchRun) -> None:
        for given in itertools.takewhile(lambda _: not progress.abandoned, batch.assignments):
            try:
                result: Body | Failure = self.answer(batch.run, batch.config, given)
            except (Exception, SystemExit) as error:  # users' code failed, which costs this client's reply alone
                result = Failure.of(error)
            except BaseException as interruption:  # it is meant for the whole program, not for this thread
                progress.interruption = interruption
                return
            started, progress.since = progress.since, time.monotonic()
            progress.results.append((result, progress.since - started))


@cache
def process_worker() -> Worker:
    """Give the worker of a process that is there only to work."""
    return Worker()
