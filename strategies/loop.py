"""The loop that the holder of a run's lock runs, on any grid: serve waiting requests, then train a step."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from flwr.serverapp import Grid
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from fedunlearn import compute
from fedunlearn.audit.metrics import accuracy
from fedunlearn.data.rows import Rows
from fedunlearn.ledger.folder import RunFolder
from fedunlearn.serving.served import served
from strategies import pipeline
from strategies.averaging import Averaging
from strategies.base import RunStrategy
from strategies.publishing import record_accuracy

logger = logging.getLogger("fedunlearn")

STRATEGIES: dict[str, Callable[[RunFolder], RunStrategy]] = {"fedavg": Averaging}
RETRY_SECONDS = 10.0


class Loop:
    def __init__(self, folder: RunFolder, grid: Grid) -> None:
        self.folder, self.grid = folder, grid
        self.strategy = STRATEGIES[folder.settings.strategy](folder)
        self.strategy.prepare()
        self._next_follow_up = 0.0

    def serve(self) -> None:
        """Answer what is waiting, and make up for erasures that had nobody to check them."""
        owed = bool(self.folder.standing().unchecked)
        with compute.reproducible(self.folder.settings):
            pipeline.serve_waiting(self.strategy, self.grid)
            if owed and time.monotonic() > self._next_follow_up and any(self.grid.get_node_ids()):
                pipeline.follow_up(self.strategy, self.grid)
                self._next_follow_up = time.monotonic() + RETRY_SECONDS

    def train(self, test: Rows | None) -> None:
        """Train whatever is left, and measure the result on `test`, or else on clients' held-out rows."""
        with compute.reproducible(self.folder.settings), _progress_bar() as show:
            while True:
                self.serve()
                done, planned = self.strategy.progress()
                show(done, planned)
                if done >= planned:
                    break
                self.strategy.advance(self.grid)
            score = accuracy(served(self.folder).module(), test) if test else self.strategy.held_out_accuracy(self.grid)
            record_accuracy(self.folder, score)


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal; elsewhere, a line of the log for each tenth."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Training")

        def show(done: int, planned: int) -> None:
            bar.update(task, completed=done, total=planned)
            if bar.disable and done and done * 10 // planned > (done - 1) * 10 // planned:
                logger.info("Trained %d of %d.", done, planned)

        yield show
