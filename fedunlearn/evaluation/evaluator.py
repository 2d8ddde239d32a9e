"""Takes the same measurements, on the same rows, of any model."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from fedunlearn.core.inference import accuracy, logits
from fedunlearn.core.rows import Rows, joined, sample
from fedunlearn.evaluation import attacks
from fedunlearn.evaluation.attacks import margins


@dataclass(frozen=True)
class Metric:
    title: str
    rows: str
    """Which of the evaluator's rows it is a share of, and so what one row is worth."""
    of_forgetting: bool = True
    """Or else it measures damage, which the model from before the request need not show."""


METRICS = {
    "test_accuracy": Metric("Test accuracy", "test", of_forgetting=False),
    "retained_accuracy": Metric("Accuracy on retained rows", "retained", of_forgetting=False),
    "forgotten_accuracy": Metric("Accuracy on forgotten rows", "forgotten"),
    "lesson": Metric("Backdoor or other lesson", "lesson"),
    "membership_auc": Metric("Membership inference, AUC", "forgotten"),
    "membership_tpr": Metric("Membership inference, TPR at 1% FPR", "forgotten"),
    "relearning_steps": Metric("Steps to relearn", ""),
    "probe_accuracy": Metric("Linear probe on forgotten rows", "forgotten"),
    "int8_accuracy": Metric("Accuracy on forgotten rows, in 8 bits", "forgotten"),
    "kl": Metric("KL from the retrain", ""),
}


@dataclass(frozen=True)
class Measurements:
    values: dict[str, float]
    outputs: Tensor
    """Logits on the forgotten rows, for the KL between two models."""
    by_class: dict[int, float]
    by_client: dict[str, float]


@dataclass(frozen=True)
class Evaluator:
    test: Rows
    by_client: Mapping[str, Rows]
    """A sample of each retained client's training rows."""
    forgotten: Rows | None
    """None where they have been deleted."""
    unseen: Rows
    """Rows like the forgotten ones that no model trained on."""
    lesson: Rows | None
    before: nn.Module | None
    lr: float

    @cached_property
    def retained(self) -> Rows:
        return joined(self.by_client.values())

    def resolution(self, metric: str) -> float:
        """Give the least change that a metric can show."""
        rows = getattr(self, METRICS[metric].rows, None)
        return 1 / len(rows) if rows else 1.0

    def outputs(self, model: nn.Module) -> Tensor:
        return logits(model, (self.forgotten or self.test).x)

    def read(self, model: nn.Module) -> Measurements:
        right = (logits(model, self.test.x).argmax(1) == self.test.y).double()
        by_client = {client: accuracy(model, rows) for client, rows in self.by_client.items()}
        values = {
            "test_accuracy": float(right.mean()),
            "retained_accuracy": float(np.average([*by_client.values()], weights=[*map(len, self.by_client.values())])),
        }
        values |= {"lesson": accuracy(model, self.lesson)} if self.lesson else {}
        outputs = self.outputs(model)
        values |= self._on_forgotten(model, self.forgotten, outputs) if self.forgotten else {}
        by_class = {label: float(right[self.test.y == label].mean()) for label in self.test.y.unique().tolist()}
        return Measurements(values, outputs, by_class, by_client)

    def _on_forgotten(self, model: nn.Module, rows: Rows, outputs: Tensor) -> dict[str, float]:
        values = {
            "forgotten_accuracy": float((outputs.argmax(1) == rows.y).double().mean()),
            "int8_accuracy": accuracy(attacks.in_8_bits(model), rows),
        }
        if self.unseen:
            scores = margins(outputs, rows.y), margins(logits(model, self.unseen.x), self.unseen.y)
            values["membership_auc"], values["membership_tpr"] = attacks.membership(*scores)
        if self.before:
            few = sample(rows, attacks.RELEARNING_ROWS)
            old_loss = float(F.cross_entropy(logits(self.before, few.x), few.y))
            values["relearning_steps"] = attacks.relearning_steps(model, few, old_loss, self.lr)
        probe = attacks.probe_accuracy(model, rows, self.retained)
        return values if probe is None else values | {"probe_accuracy": probe}
