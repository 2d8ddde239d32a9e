"""The loop that the holder of a run's lock runs, on any backend: serve waiting requests, train a step, or wait."""

import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from fedunlearn.core import inference
from fedunlearn.core.rows import Rows
from fedunlearn.core.schema import Schema
from fedunlearn.service.federation import POLL_SECONDS
from fedunlearn.service.listener import Listener
from fedunlearn.serving.served import served
from fedunlearn.standalone import resources
from fedunlearn.storage.folder import RunFolder
from fedunlearn.strategies import pipeline, tracing
from fedunlearn.strategies.admission import Admission
from fedunlearn.strategies.backend import Backend
from fedunlearn.strategies.base import RunStrategy
from fedunlearn.strategies.calls import NoClientAnswered
from fedunlearn.strategies.publishing import record_metrics
from fedunlearn.strategies.table import strategy_for
from fedunlearn.system import compute
from fedunlearn.system.console import event, logger

TestRows = Callable[[Schema], Rows | None]
"""The server's test rows under a schema, if it has any."""
RETRY_SECONDS = 10.0
"""The wait between tries at work that found no client to do it."""


class Loop:
    def __init__(
        self,
        folder: RunFolder,
        backend: Backend,
        strategy: RunStrategy | None = None,
        after_step: Callable[[], None] | None = None,
        idle: Callable[[], None] = lambda: None,
    ) -> None:
        """`after_step` sees each step once it is stored. `idle` is called between steps, when no request is due."""
        self.folder, self.backend, self._after_step, self._idle = folder, backend, after_step, idle
        self.strategy = strategy or strategy_for(folder)
        with compute.reproducible(folder.settings):
            self.strategy.prepare()
        self._next_follow_up = self._next_step = 0.0

    def run(
        self, test: TestRows | None, listener: Listener | None, admission: Admission | None = None, train: bool = True
    ) -> None:
        """Train what is left. With a listener, take calls meanwhile, and afterwards until interrupted."""
        with listener.serving(admission or Admission(self.folder)) if listener else nullcontext():
            if train:
                self.train(test)
            if listener:
                with suppress(KeyboardInterrupt), _terminate_as_interrupt():
                    logger.info("Waiting for requests.", extra=event("waiting"))
                    while True:
                        self.serve()
                        self._idle()
                        time.sleep(POLL_SECONDS)

    def serve(self) -> None:
        """Answer what is waiting, and make up for erasures that had nobody to check them."""
        if work := self._due():
            self.strategy.flush()
            with compute.reproducible(self.folder.settings):
                work()

    def has_work(self) -> bool:
        return self._due() is not None

    def _due(self) -> Callable[[], None] | None:
        waiting = self.folder.requests.waiting()
        if any(not request.waits_for for request in waiting):
            return partial(pipeline.serve_waiting, self.strategy, self.backend)
        if self.folder.searches.waiting():
            return partial(tracing.answer_searches, self.folder, self.backend)
        if self.folder.manifest.deployed and self.folder.requests.accuracy_wanted:
            return self._measure
        if (waiting or self.folder.exclusions().unchecked) and time.monotonic() > self._next_follow_up:
            return self._follow_up
        return None

    def _follow_up(self) -> None:
        if self.backend.online():
            pipeline.serve_waiting(self.strategy, self.backend, again=True)
            pipeline.follow_up(self.strategy, self.backend)
        self._next_follow_up = time.monotonic() + RETRY_SECONDS

    def _measure(self) -> None:
        record_metrics(self.folder, self.strategy.evaluation().on(self.backend))
        self.folder.requests.accuracy_wanted = False

    def train(self, test: TestRows | None) -> None:
        """Train whatever is left, and measure the result on `test`, or else on clients' held-out rows."""
        needed, free = self.strategy.room_needed(), shutil.disk_usage(self.folder.path).free
        if needed > free:
            logger.warning(
                "The log of this run and an erasure from it need about %s of disk, and %s is free. Make room, or start "
                "again with a log.window. If the disk fills, the run stops and can be resumed.",
                *map(resources.size, (needed, free)),
            )
        with compute.reproducible(self.folder.settings), _progress_bar() as show:
            self.advance_to_end(show)
            self.strategy.conclude()
            pipeline.after_training(self.strategy, self.backend)
            rows = test(self.folder.config.data) if test else None
            if rows:
                record_metrics(
                    self.folder, inference.metrics(self.folder.config.task, served(self.folder).module(), rows)
                )
            else:
                self._measure()
        self.serve()

    def advance_to_end(self, show: Callable[[int, int], None] = lambda done, planned: None) -> None:
        try:
            while True:
                self.serve()
                done, planned = self.strategy.progress()
                show(done, planned)
                if done >= planned:
                    return
                self._idle()
                self._step()
        finally:
            self.strategy.flush()

    def _step(self) -> None:
        if time.monotonic() < self._next_step or not self.backend.ready():
            time.sleep(POLL_SECONDS)
            return
        try:
            self.strategy.training(self.backend).on(self.backend)
            if self._after_step:
                self.strategy.flush()
                self._after_step()
        except NoClientAnswered as error:
            if not self.folder.manifest.deployed:
                raise
            logger.warning("%s Trying again in %g s.", error, RETRY_SECONDS)  # real sites come back
            self._next_step = time.monotonic() + RETRY_SECONDS


@contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    """Treat SIGTERM as Ctrl-C, so that a waiting service stops cleanly. Only the main thread gets signals."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None]]:
    """Show a bar on a terminal; elsewhere, a line of the log for each fifth."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal)
    with bar:
        task = bar.add_task("Training")

        def show(done: int, planned: int) -> None:
            if bar.disable and planned and done * 5 // planned > bar.tasks[0].completed * 5 // planned:
                logger.info("Trained %d of %d.", done, planned, extra=event("trained", done=done))
            bar.update(task, completed=done, total=planned, refresh=True)

        yield show
