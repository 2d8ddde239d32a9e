"""What the loop needs of a strategy, beyond Flower's own interface."""

from abc import abstractmethod

from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedunlearn.ledger.folder import RunFolder


class RunStrategy(Strategy):
    """A strategy whose whole state is its run folder, so that it can stop and go on at any step."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder

    @abstractmethod
    def prepare(self) -> None:
        """Publish whatever a new run starts from, unless that has been done."""

    @abstractmethod
    def progress(self) -> tuple[int, int]:
        """Steps done, and steps planned."""

    @abstractmethod
    def advance(self, grid: Grid) -> None:
        """Do one step of training and publish it. Waiting requests are served between steps."""

    @abstractmethod
    def held_out_accuracy(self, grid: Grid) -> float | None:
        """The served model's accuracy on the rows that clients hold out, if they hold out any."""
