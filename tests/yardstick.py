"""The quick measure of an erasure: three figures against one retrain."""

import time
from collections.abc import Collection
from dataclasses import dataclass

from torch import nn

from fedunlearn import compute
from fedunlearn.audit.metrics import accuracy, divergence
from fedunlearn.ledger.folder import RunFolder
from fedunlearn.ledger.request import Target
from simulations.studies.material import Material
from simulations.studies.references import Retrainer


@dataclass(frozen=True)
class Scores:
    accuracy: float
    backdoor: float
    kl: float
    """From the retrained model's outputs, on the forgotten rows."""


class Yardstick:
    """Retrains a backdoor run without its scenario's client, or without `samples` of it, and without `others`."""

    def __init__(self, folder: RunFolder, samples: Collection[str] = (), others: Collection[str] = ()) -> None:
        self._settings, self._retrainer = folder.settings, Retrainer(folder)
        self.targets = [Target(clients=[folder.settings.scenario.client, *others], samples=list(samples) or None)]
        self._exam, started = Material(folder, self.targets).exam(None), time.perf_counter()
        self.reference = self._retrainer.train(self.targets)
        self.seconds = time.perf_counter() - started

    def noise(self) -> Scores:
        """Of a second retrain, which differs only in batch order."""
        return self.score(self._retrainer.train(self.targets, order_seed=1))

    def score(self, model: nn.Module) -> Scores:
        test, stamped, forgotten = self._exam.test, self._exam.lesson, self._exam.forgotten
        assert stamped and forgotten
        with compute.reproducible(self._settings):
            return Scores(
                accuracy(model, test), accuracy(model, stamped), divergence(model, self.reference, forgotten.x)
            )
