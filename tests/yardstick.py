"""The quick measure of an erasure: three figures against one retrain."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import nn

from fedunlearn.core.inference import accuracy, logits
from fedunlearn.models.building import rebuild
from fedunlearn.simulations.audit.retraining import Retrainer
from fedunlearn.simulations.audit.splits import EvalSplits
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.request import Target
from fedunlearn.system import compute


@dataclass(frozen=True)
class Scores:
    accuracy: float
    backdoor: float
    kl: float
    """From the retrained model's outputs, on the forgotten rows."""


class Yardstick:
    """Retrains a backdoor run without its scenario's client, or without `samples` of it, and without `others`."""

    def __init__(
        self, folder: RunFolder, samples: Collection[str] = (), others: Collection[str] = (), kept: Path | None = None
    ) -> None:
        """`kept` names files in which the retrains are kept for the next time."""
        self._folder, self._kept, self.task = folder, kept, folder.config.task
        self.targets = [Target(clients=[folder.settings.scenario.client, *others], samples=list(samples) or None)]
        self._evaluator, self.reference = (
            EvalSplits(folder, self.targets).evaluator(None),
            self._retrained(order_seed=0),
        )

    @cached_property
    def reordered(self) -> nn.Module:
        """A second retrain, which differs only in batch order."""
        return self._retrained(order_seed=1)

    def noise(self) -> Scores:
        return self.score(self.reordered)

    def score(self, model: nn.Module) -> Scores:
        test, stamped, forgotten = self._evaluator.test, self._evaluator.lesson, self._evaluator.forgotten
        assert forgotten
        with compute.reproducible(self._folder.settings):
            taught = accuracy(model, stamped) if stamped else 0.0
            kl = self.task.divergence(logits(model, forgotten.x), logits(self.reference, forgotten.x))
            return Scores(accuracy(model, test), taught, kl)

    def _retrained(self, order_seed: int) -> nn.Module:
        path = self._kept and self._kept.with_suffix(f".{order_seed}.safetensors")
        if path and path.exists():
            return rebuild(self._folder.config, load_file(path))
        model = Retrainer(self._folder).train(self.targets, order_seed=order_seed)
        if path:
            save_file({name: tensor.clone() for name, tensor in model.state_dict().items()}, path)
        return model
