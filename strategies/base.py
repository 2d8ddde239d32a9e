"""What the loop needs of a strategy, beyond Flower's own interface."""

from abc import abstractmethod

from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedunlearn.errors import Refused
from fedunlearn.ledger.conditions import Conditions
from fedunlearn.ledger.folder import RunFolder
from fedunlearn.ledger.manifest import Brief, Manifest
from fedunlearn.models.building import rebuild


class RunStrategy(Strategy):
    """A strategy whose whole state is its run folder, so that it can stop and go on at any step."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder

    @classmethod
    def check(cls, manifest: Manifest) -> None:
        """Refuse a run that this strategy could not train, before its folder is made."""

    @classmethod
    def check_code(cls, brief: Brief) -> None:
        """Refuse where the user's model or functions cannot be had here as the run knows them."""
        rebuild(brief)

    @abstractmethod
    def conditions(self) -> Conditions:
        """Those under which the served model was computed."""

    @abstractmethod
    def prepare(self) -> None:
        """Publish whatever a new run starts from, unless that has been done."""

    @abstractmethod
    def progress(self) -> tuple[int, int]:
        """Steps done, and steps planned."""

    @abstractmethod
    def advance(self, grid: Grid) -> None:
        """Do one step of training, and publish it by the next `settle`. Waiting requests are served between steps."""

    def settle(self) -> None:
        """Return once every step is published. Whatever reads or changes the stored state calls this first."""

    def close(self) -> None:
        """Settle, and end any thread of its own. It can still advance afterwards."""
        self.settle()

    def reread(self) -> None:
        """Take up the schema and the layout as they now are. A request can change them."""

    @abstractmethod
    def held_out_accuracy(self, grid: Grid) -> float | None:
        """The served model's accuracy on the rows that clients hold out, if they hold out any."""

    def room_needed(self) -> int:
        """The bytes of disk that the steps still to come, and then an erasure, will take."""
        return 0

    def conclude(self, grid: Grid) -> None:
        """What follows the last step. It is called again whenever a finished run is resumed."""

    def recompute(self) -> list[str]:
        """Redo what the server can redo alone, and say where the bytes differ from those stored."""
        raise Refused("only a purge run can be recomputed without its clients. Compare with `--method retrain`.")
