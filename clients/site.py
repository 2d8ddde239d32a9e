"""A client as its handlers see it: its rows, its own disk, and a model to work with."""

import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fedunlearn import compute
from fedunlearn.data.holding import Holding
from fedunlearn.data.omitted import Omitted
from fedunlearn.data.rows import Rows
from fedunlearn.errors import Refused
from fedunlearn.ledger.manifest import Brief
from fedunlearn.messages import UNKNOWN_ROWS
from fedunlearn.models import state
from fedunlearn.models.building import rebuild_as_started
from fedunlearn.settings.definition import Settings

_worker = threading.local()  # a client that hangs keeps its thread's model, and the next thread builds another


@dataclass(frozen=True)
class Site:
    id: str
    brief: Brief
    holding: Holding
    """All that it holds, omitted rows too."""
    omitted: Omitted
    folder: Path
    """For what must outlive a restart. It may not exist yet."""
    node: Mapping[str, bool | float | str]
    """The site's own configuration, which the server cannot set."""
    started: float = field(default_factory=time.monotonic)

    @property
    def settings(self) -> Settings:
        return self.brief.settings

    def kept(self, rows: Rows) -> Rows:
        return rows.without(self.omitted.rows, self.omitted.classes)

    def rows(self, number: int, again: bool = False) -> Rows:
        """What it trains on in round `number`."""
        rows = self.kept(self.holding.train)
        if again:
            self.holding.check(range(number, number + 1))
            return self.holding.as_of(rows, number)
        self.holding.save(number)
        return rows

    def conditions(self, rows: Rows, number: int, again: bool) -> dict[str, Any]:
        """The fields of a `Work` reply, for round `number` on `rows`."""
        return {
            "machine": compute.machine(self.settings),
            "changed": self.holding.changed(rows, number) if again else 0,
        }

    def check_rows(self, ids: Sequence[str]) -> None:
        """Refuse a request whose ids might mean other rows, or none."""
        if ids and (problem := self.holding.problem(ids)):
            raise Refused(f"{UNKNOWN_ROWS}: {problem}")

    def model(self, weights: Tensor) -> nn.Module:
        return self.loaded(weights).model

    def loaded(self, weights: Tensor) -> state.Loaded:
        """The worker's one copy of the run's model, holding `weights`."""
        if getattr(_worker, "brief", None) is not self.brief:
            built = rebuild_as_started(self.brief).to(compute.device(self.settings))
            _worker.loaded, _worker.brief = state.Loaded(built, self.brief.layout), self.brief
        loaded: state.Loaded = _worker.loaded
        loaded.load(weights)
        return loaded

    def check_time(self) -> None:
        if time.monotonic() - self.started > self.settings.timeout:
            raise TimeoutError(f"still working after the timeout of {self.settings.timeout:g} s")
