"""An erasure beside retraining, on the backdoor scenario."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from fedunlearn import compute
from fedunlearn.audit.metrics import accuracy, divergence
from fedunlearn.data.sources import open_source
from fedunlearn.errors import Refused
from fedunlearn.ledger.manifest import Brief
from fedunlearn.settings.definition import comma_list
from simulations.engines.table import Engine
from simulations.holdings import holding
from simulations.scenarios import Backdoor
from simulations.training import train


@dataclass(frozen=True)
class Scores:
    accuracy: float
    backdoor: float
    kl: float
    """From the retrained model's outputs, on the forgotten client's rows."""


class Yardstick:
    """Retrains a run without its scenario's client, and scores models against the result."""

    def __init__(self, brief: Brief, engine: str | Engine = "local") -> None:
        self._settings = settings = brief.settings
        source = open_source(settings, brief.home)
        if (test := source.test(brief.data)) is None:
            raise Refused("comparing with retraining needs test rows on the server: set data.test.")
        self._test, self._triggered = test, Backdoor(settings, brief.data).probe(test)
        self._forgotten = holding(source, brief, settings.scenario.client).train.x
        exclude = ",".join([*comma_list(settings.exclude), settings.scenario.client])
        with tempfile.TemporaryDirectory() as scratch:
            started = time.perf_counter()
            reference = train(
                out=Path(scratch),
                settings=settings.dotted() | {"exclude": exclude},
                engine=engine,
                home=brief.home,
            )
            self.seconds = time.perf_counter() - started
            self.reference = reference.model()

    def score(self, model: nn.Module) -> Scores:
        with compute.reproducible(self._settings):
            return Scores(
                accuracy(model, self._test),
                accuracy(model, self._triggered),
                divergence(model, self.reference, self._forgotten),
            )
