"""One worker: it does the tasks of a batch in turn, and trains small clients side by side."""

import itertools
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from fedunlearn.clients import side_by_side, training
from fedunlearn.clients.handlers import HANDLERS, Handlers, handle
from fedunlearn.clients.local_round import LocalRound
from fedunlearn.clients.site import ModelCache, Site
from fedunlearn.core.failures import Failure
from fedunlearn.core.messages import Assignment, Body, RunFunction, Train, Trained
from fedunlearn.core.tensors import finite
from fedunlearn.methods.target_rows import RunOnTarget
from fedunlearn.settings.run_config import RunConfig
from fedunlearn.simulations import leaver
from fedunlearn.simulations.data_cache import DataCache
from fedunlearn.storage.folder import site_folder
from fedunlearn.storage.update_writer import Destination, UpdateWriter, Written
from fedunlearn.system import compute

SIMULATED: Handlers = {**HANDLERS, RunFunction: leaver.run_function, RunOnTarget: leaver.run_function}
Timed = tuple[Body | Failure, float]
"""A task's result, and the seconds that it took."""
WAITING_BYTES = 2**28
"""The most rows that are held for clients that wait for a lane."""
NO_WEIGHTS, NOT_FINITE = torch.empty(0), "weights: not finite"


@dataclass(frozen=True)
class TaskBatch:
    """Tasks for one worker. Calling it runs them on the worker of the process that it is in."""

    run: Path
    config: RunConfig
    assignments: Sequence[Assignment]
    destination: Destination | None = None
    """Where the updates go, in place of the replies."""

    def __call__(self) -> tuple[list[Timed], Written | None]:
        writer = UpdateWriter(self.destination, len(self.assignments)) if self.destination else None
        return process_worker().run(self, writer), writer.close() if writer else None


class Worker:
    """Keeps clients' rows and a model. Tasks run on a thread of their own, so one that hangs can be left behind."""

    def __init__(self) -> None:
        self.data, self.models = DataCache(), ModelCache()

    def run(self, batch: TaskBatch, writer: UpdateWriter | None = None) -> list[Timed]:
        results: dict[str, Timed] = {}
        while rest := [given for given in batch.assignments if given.client not in results]:
            if not BatchRun(replace(batch, assignments=rest), self.data, self.models, writer, results).watch():
                self.models = ModelCache()  # the thread keeps its model
        return [results[given.client] for given in batch.assignments]


@dataclass
class BatchRun:
    """One thread's way through a batch."""

    batch: TaskBatch
    data: DataCache
    models: ModelCache
    writer: UpdateWriter | None
    results: dict[str, Timed]
    _in_hand: tuple[Sequence[str], float] = field(default_factory=lambda: ((), time.monotonic()))
    """The clients that are being worked for, and since when."""
    _abandoned: bool = False
    _interruption: BaseException | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)
    """Held while results are kept, so that a thread that has been left behind adds none."""

    def watch(self) -> bool:
        """Do the tasks until one hangs, and say whether none did."""
        timeout = self.batch.config.settings.timeout
        thread = threading.Thread(target=self._work, name="simulated clients", daemon=True)
        thread.start()
        try:
            while thread.is_alive():
                with self._lock:
                    clients, since = self._in_hand
                    left = since + timeout * len(clients) - time.monotonic() if clients else timeout
                    if left <= 0:
                        late = Failure(f"no reply within the timeout of {timeout:g} s"), timeout
                        self.results |= dict.fromkeys(clients, late)
                        self._abandoned = True
                        return False
                thread.join(min(left, timeout))
        finally:
            self._abandoned = True
        if self._interruption:
            raise self._interruption
        return True

    def _work(self) -> None:
        try:
            with compute.reproducible(self.batch.config.settings):
                rest = itertools.takewhile(lambda _: not self._abandoned, self.batch.assignments)
                while waiting := self._until_enough_wait(rest):
                    for group in itertools.takewhile(lambda _: not self._abandoned, side_by_side.groups(waiting)):
                        self._train(group)
        except BaseException as interruption:  # it is meant for the whole program, not for this thread
            self._interruption = interruption

    def _until_enough_wait(self, assignments: Iterator[Assignment]) -> list[LocalRound]:
        """Do tasks, but set aside the rounds that can share lanes. Rows that the user's code reads cannot."""
        run, config, waiting, held = self.batch.run, self.batch.config, list[LocalRound](), 0
        for given in assignments:
            reply = None
            with self._working_for([given.client]):
                state = site_folder(run, given.client)
                data = self.data.get(config, given.client, state, given.omitted)
                site = Site(given.client, config, data, given.omitted, state, self.models)
                if type(given.task) is not Train:
                    reply = handle(site, given.task, SIMULATED)
                elif (
                    work := handle(site, given.task, {Train: LocalRound.of})
                ).lane_sizes and work.batches.rows.x.nbytes:
                    waiting.append(work)
                    held += work.batches.rows.x.nbytes
                else:
                    reply = training.train_alone(work)
            if reply:
                self._keep(given, reply)
            if held > WAITING_BYTES:
                break
        return waiting

    def _train(self, group: Sequence[LocalRound]) -> None:
        """Train a group. If anything goes wrong, each client is tried alone, so that only the one at fault is lost."""
        clients, replies, task = [work.site.id for work in group], list[Trained](), group[0].task
        with self._working_for(clients):
            weights, losses = side_by_side.train(group)
            trained = zip(group, weights, losses, strict=True)
            found = [work.reply(NO_WEIGHTS if self.writer else own.clone(), loss) for work, own, loss in trained]
            if not finite(weights):
                raise Failure(NOT_FINITE)
            replies = found
        if replies:
            self._keep_all(dict(zip(clients, replies, strict=True)), task, weights)
        elif len(group) > 1:
            for work in group:
                self._train([work])

    def _keep(self, given: Assignment, reply: Body) -> None:
        if not (self.writer and isinstance(reply, Trained) and isinstance(given.task, Train)):
            self._keep_all({given.client: reply})
        elif finite(reply.weights):
            emptied = reply.model_copy(update={"weights": NO_WEIGHTS})
            self._keep_all({given.client: emptied}, given.task, reply.weights[None])
        else:
            self._keep_all({given.client: Failure(NOT_FINITE)})

    def _keep_all(
        self, replies: Mapping[str, Body | Failure], task: Train | None = None, weights: Tensor = NO_WEIGHTS
    ) -> None:
        with self._lock:
            if self._abandoned:
                return
            if self.writer and task:
                rows = [reply.rows for reply in replies.values() if isinstance(reply, Trained)]
                self.writer.add(list(replies), rows, weights.sub_(task.weights.to(weights.device)))
            seconds = (time.monotonic() - self._in_hand[1]) / len(replies)
            self.results |= {client: (reply, seconds) for client, reply in replies.items()}

    @contextmanager
    def _working_for(self, clients: Sequence[str]) -> Iterator[None]:
        """Time the block. An error in it is put down to users' code, and costs a lone client its reply."""
        self._in_hand = clients, time.monotonic()
        try:
            yield
        except (Exception, SystemExit) as error:
            if len(clients) == 1:
                self._keep_all({clients[0]: Failure.of(error)})
        finally:
            self._in_hand = (), self._in_hand[1]


@cache
def process_worker() -> Worker:
    """Give the worker of a process that is there only to work."""
    return Worker()
