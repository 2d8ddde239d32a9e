"""What the loop needs of a strategy."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Self

from fedunlearn.core import pooling
from fedunlearn.core.messages import ClientTask, Evaluated, Located
from fedunlearn.errors import Refused
from fedunlearn.methods import table
from fedunlearn.models.building import rebuild
from fedunlearn.settings.run_config import RunConfig
from fedunlearn.storage.conditions import Conditions
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.manifest import Manifest
from fedunlearn.storage.store import Staged
from fedunlearn.strategies import calls
from fedunlearn.strategies.calls import Answers, Call
from fedunlearn.strategies.flower_strategy import FlowerStrategy


@dataclass(frozen=True)
class RerunFindings:
    """What a strategy has found out while rounds were run again for a request, whichever method asked for them."""

    exact: bool = True
    """Whether running every round again gives what a fresh run would."""
    qualifications: Sequence[str] = ()
    details: Mapping[str, object] = field(default_factory=dict)
    staged: Sequence[Staged] = ()
    client_work: float = 0.0
    """The work that finding this out took, as a share of retraining's."""


class RunStrategy(FlowerStrategy):
    """A strategy whose whole state is its run folder, so that it can stop and go on at any step."""

    @classmethod
    def check(cls, manifest: Manifest) -> None:
        """Refuse a run that this strategy could not train, before its folder is made."""

    @classmethod
    def check_code(cls, config: RunConfig) -> None:
        """Refuse where the user's model or functions cannot be had here as the run knows them."""
        rebuild(config)

    @classmethod
    def own_rows(cls, folder: RunFolder, subjects: Sequence[str]) -> Located:
        """Find the rows about these people that the server itself trains on."""
        return Located(rows=0, trained_rows=0)

    @abstractmethod
    def conditions(self) -> Conditions:
        """Find the conditions under which the served model was computed."""

    @abstractmethod
    def progress(self) -> tuple[int, int]:
        """Count the steps done, and the steps planned."""

    def viewing(self, folder: RunFolder) -> Self:
        """Make a strategy for another view of the run, whose work counts among this one's findings."""
        return type(self)(folder)

    def begin_request(self) -> None:
        """Start new findings."""

    def findings(self) -> RerunFindings:
        return RerunFindings()

    def reread(self) -> None:
        """Take up the schema and the layout as they now are. A request can change them."""

    def room_needed(self) -> int:
        """Estimate the bytes of disk that the steps still to come, and then an erasure, will take."""
        return 0

    def conclude(self) -> None:
        """Do what follows the last step. It is called again whenever a finished run is resumed."""

    def recompute(self) -> list[str]:
        """Redo what the server can redo alone, and say where the bytes differ from those stored."""
        own = " or ".join(table.STRATEGIES)
        raise Refused(f"only a {own} run can be recomputed without its clients. Compare with `--method retrain`.")

    def _pooled(self, tasks: Mapping[str, ClientTask[Evaluated]]) -> Call[dict[str, float]]:
        task = self.folder.config.task

        def pool(answers: Answers[Evaluated]) -> dict[str, float]:
            return pooling.metrics(task, answers.usable.values())

        return calls.call(self.folder, tasks, partial(pooling.check, task)).then(pool)
