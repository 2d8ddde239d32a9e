"""A client as its handlers see it: its rows, its own disk, and a model to work with."""

import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor, nn

from fedunlearn import compute
from fedunlearn.data.sources import Holding
from fedunlearn.errors import Refused
from fedunlearn.ledger.manifest import Brief
from fedunlearn.models import state
from fedunlearn.models.building import rebuild
from fedunlearn.settings.definition import Settings

_worker = threading.local()  # a client that hangs keeps its thread's model, and the next thread builds another


@dataclass(frozen=True)
class Site:
    id: str
    brief: Brief
    holding: Holding
    folder: Path
    """For what must outlive a restart. It may not exist yet."""
    started: float = field(default_factory=time.monotonic)

    @property
    def settings(self) -> Settings:
        return self.brief.settings

    def model(self, weights: Tensor) -> nn.Module:
        """The worker's one copy of the run's model, holding `weights`."""
        if getattr(_worker, "brief", None) is not self.brief:
            built, layout = rebuild(self.brief), self.brief.layout
            if state.sha256(state.frozen(built.state_dict(), layout)) != layout.frozen_sha256:
                raise Refused("the model's frozen tensors, as built here, are not those that the run started with.")
            _worker.model, _worker.brief = built.to(compute.device(self.settings)), self.brief
        model: nn.Module = _worker.model
        state.load(model, weights, self.brief.layout)
        return model

    def check_time(self) -> None:
        if time.monotonic() - self.started > self.settings.timeout:
            raise TimeoutError(f"still working after the timeout of {self.settings.timeout:g} s")
