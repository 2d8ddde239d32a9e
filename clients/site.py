"""A client as its handlers see it: its rows, its own disk, and a model to work with."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fedunlearn.clients.lanes.planning import Lanes
from fedunlearn.core import inference
from fedunlearn.core.failures import Cause, Failure
from fedunlearn.core.messages import Evaluated
from fedunlearn.core.omitted import Omitted, RowNames
from fedunlearn.core.rows import Rows
from fedunlearn.core.state_dicts import FlatModel
from fedunlearn.data.client_data import ClientData
from fedunlearn.models.building import rebuild_as_started
from fedunlearn.settings.definition import Settings
from fedunlearn.settings.run_config import RunConfig
from fedunlearn.system import compute


class ModelCache:
    """One copy of a run's model, which a worker's clients take turns with."""

    _config: RunConfig | None = None

    def get(self, config: RunConfig) -> FlatModel:
        if config is not self._config and config != self._config:
            self._model = FlatModel(rebuild_as_started(config).to(compute.device(config.settings)), config.layout)
            self._lanes = Lanes(config, self._model)
        self._config = config
        return self._model

    def lanes(self, config: RunConfig) -> Lanes:
        self.get(config)
        return self._lanes


@dataclass(frozen=True)
class Site:
    id: str
    config: RunConfig
    data: ClientData
    """All of the client's rows, omitted rows too."""
    omitted: Omitted
    folder: Path
    """The client's own disk, for what must outlive a restart. It may not exist yet."""
    models: ModelCache
    node: Mapping[str, bool | float | str] = field(default_factory=dict)
    """The site's own configuration, which the server cannot set."""
    started: float = field(default_factory=time.monotonic)

    @property
    def settings(self) -> Settings:
        return self.config.settings

    @property
    def lanes(self) -> Lanes:
        return self.models.lanes(self.config)

    def kept(self, rows: Rows) -> Rows:
        return self.data.kept(rows, self.omitted)

    def rows(self, number: int, again: bool = False) -> Rows:
        """Select the rows that the client trains on in round `number`."""
        rows = self.kept(self.data.train)
        if again:
            self.data.check(range(number, number + 1))
            return self.data.as_of(rows, number)
        self.data.save(number)
        return rows

    def conditions(self, rows: Rows, number: int, again: bool) -> dict[str, Any]:
        """Give the fields of a `Work` reply, for round `number` on `rows`."""
        changed = self.data.changed(rows, number) if again else 0
        return {"machine": compute.machine(self.settings), "changed": changed}

    def names(self, rows: Iterable[str]) -> RowNames:
        """Take names that a task gives for some of the omitted rows."""
        return RowNames(rows=tuple(rows), key=self.omitted.key)

    def check_rows(self, ids: RowNames) -> None:
        """Refuse a request whose ids might mean other rows, or none."""
        if ids.has("record") and (problem := self.data.problem(ids)):
            raise Failure(f"the request is void: {problem}", Cause.UNKNOWN_ROWS)

    def model(self, weights: Tensor) -> nn.Module:
        return self.loaded(weights).model

    def loaded(self, weights: Tensor) -> FlatModel:
        """Return the worker's one copy of the run's model, with `weights` loaded."""
        loaded = self.models.get(self.config)
        loaded.load(weights)
        return loaded

    def evaluate(self, model: nn.Module) -> Evaluated:
        """Score a model on the rows that the client holds out."""
        rows = self.kept(self.data.held_out)
        return Evaluated(rows=len(rows), sums=inference.score(self.config.task, model, rows))

    def check_time(self) -> None:
        if time.monotonic() - self.started > self.settings.timeout:
            raise TimeoutError(f"still working after the timeout of {self.settings.timeout:g} s")
