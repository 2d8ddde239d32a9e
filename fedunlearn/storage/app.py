"""What a run has found out about the Flower app that it wraps."""

from typing import Any, Self

from pydantic import BaseModel

from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.store import Staged

KIND = "app"
RUN_VARIABLE = "FEDUNLEARN_RUN"
"""Names the run folder to an app that was started only to serve that folder's requests."""


class StrategyCall(BaseModel, frozen=True):
    """A strategy's class as "module:name", and those of its arguments that are numbers, flags or record keys."""

    kind: str
    arguments: dict[str, bool | int | float | str]


class App(BaseModel, frozen=True):
    strategy: list[StrategyCall]
    """The strategy, and then each that it wraps."""
    stock: StrategyCall | None = None
    """One of Flower's own that aggregates alike, which a process without the app can run."""
    array_names: tuple[str, ...]
    run_config: dict[str, Any] = {}
    lineage: str = ""
    """The name under which clients keep the state that goes with the served model. Each retrain has a new one."""
    keeps_state: bool = False
    adds_noise: bool = False
    clients_add_noise: bool = False
    other_replies: bool = False
    """Whether a train reply has held other arrays than the model's new weights."""
    format_1: bool = False
    """Whether its first rounds were logged in format 1, which did not record the config that it started with."""
    learns_from_evaluation: bool = False
    sends_own_messages: bool = False
    leave_out_rows: tuple[str, ...] = ()
    """The clients that call `kept_rows`."""

    @classmethod
    def of(cls, folder: RunFolder) -> Self | None:
        """Read the record. A run of the product's own has none, nor has a wrapped one of format 1."""
        stored = folder.store.get(KIND, 0) if folder.manifest.wrapped else None
        return cls(**stored.notes) if stored else None

    @property
    def name(self) -> str:
        return self.strategy[0].kind.rpartition(":")[2].rpartition(".")[2].lower()

    @property
    def why_only_retraining(self) -> str | None:
        """The reason why its logged updates cannot be shifted into those of other weights, if there is one."""
        if self.keeps_state:
            return "the app's clients keep state, which learnt from the target too."
        if self.adds_noise or self.clients_add_noise:
            return "the app adds noise, whose guarantee would not cover one client's data in the others' updates."
        return "the app's clients reply with other arrays than their weights." if self.other_replies else None

    def stage(self, folder: RunFolder) -> Staged:
        return folder.store.stage(KIND, 0, notes=self.model_dump(mode="json"))


def lineages(folder: RunFolder) -> list[str]:
    """List the served model's lineage, and that of any model on hold."""
    return [record.notes["lineage"] for record in (*folder.store.all(KIND), *folder.store.on_hold(KIND))]
