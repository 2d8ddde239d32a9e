"""Takes the same measurements, on the same rows, of any model."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor, nn

from fedunlearn.core import inference, metrics
from fedunlearn.core.lazy import Lazy
from fedunlearn.core.rows import Rows, joined, sample
from fedunlearn.core.task import BATCH_VALUES, Task
from fedunlearn.evaluation import attacks


@dataclass(frozen=True)
class Metric:
    title: str
    rows: str
    """Which of the evaluator's rows it is a share of, and so what one row is worth."""
    of_forgetting: bool = True
    """Or else it measures damage, which the model from before the request need not show."""


OF_TEXT = {
    "utility": Metric("Utility on retained rows", "retained", of_forgetting=False),
    "answer_probability": Metric("Answer probability on forgotten rows", "forgotten"),
    "rouge_l": Metric("ROUGE-L on forgotten rows", "forgotten"),
    "extraction_strength": Metric("Extraction strength", "forgotten"),
    "min_k_auc": Metric("Min-k membership, AUC", "forgotten"),
    "truth_ratio": Metric("Truth ratio on forgotten rows", "forgotten"),
    "forget_quality": Metric("Forget quality", "forgotten"),
    "relearnt_perplexity": Metric("Perplexity on forgotten rows, after relearning others", "forgotten"),
}
"""What only a language model is judged by."""


def judged(main: str) -> dict[str, Metric]:
    """List what is judged against retraining, for a task with this main metric."""
    name = metrics.title(main)
    first = name[0].upper() + name[1:]
    return {
        f"test_{main}": Metric(f"Test {name}", "test", of_forgetting=False),
        f"retained_{main}": Metric(f"{first} on retained rows", "retained", of_forgetting=False),
        f"forgotten_{main}": Metric(f"{first} on forgotten rows", "forgotten"),
        "lesson": Metric("Backdoor or other lesson", "lesson"),
        "membership_auc": Metric("Membership inference, AUC", "forgotten"),
        "membership_tpr": Metric("Membership inference, TPR at 1% FPR", "forgotten"),
        "relearning_steps": Metric("Steps to relearn", ""),
        "probe_accuracy": Metric("Linear probe on forgotten rows", "forgotten"),
        f"int8_{main}": Metric(f"{first} on forgotten rows, in 8 bits", "forgotten"),
        **(OF_TEXT if main == "perplexity" else {}),
        "kl": Metric("KL from the retrain", ""),
    }


@dataclass(frozen=True, eq=False)
class Outputs:
    """A model's outputs on some rows, by the batch. Those that are too large to keep are computed each time."""

    task: Task
    model: nn.Module
    x: Tensor | Lazy

    def __iter__(self) -> Iterator[Tensor]:
        small = len(self.x) * math.prod(self.task.output_shape) <= BATCH_VALUES
        return iter(self._kept) if small else inference.outputs(self.model, self.x, self.task.batch)

    @cached_property
    def _kept(self) -> list[Tensor]:
        return list(inference.outputs(self.model, self.x, self.task.batch))

    def divergence(self, reference: Outputs) -> float:
        return inference.divergence(self.task, self, reference)


@dataclass(frozen=True)
class Measurements:
    values: dict[str, float]
    metrics: dict[str, float]
    """All of the task's, on the test rows."""
    outputs: Outputs
    """On the forgotten rows, for the KL between two models."""
    by_class: dict[str, float]
    by_client: dict[str, float]
    samples: dict[str, list[float]] = field(default_factory=dict)
    """A figure for each row. What is judged is the p-value of their having the retrain's distribution."""


@dataclass(frozen=True)
class Evaluator:
    task: Task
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
        rows = getattr(self, judged(self.task.main_metric)[metric].rows, None)
        return 1 / len(rows) if rows else 1.0

    def outputs(self, model: nn.Module) -> Outputs:
        return Outputs(self.task, model, (self.forgotten or self.test).x)

    def read(self, model: nn.Module) -> Measurements:
        task, main = self.task, self.task.main_metric
        sums = inference.sums(task, model, self.test)
        on_test = task.metrics(len(self.test), sums)
        clients = {client: inference.sums(task, model, rows) for client, rows in self.by_client.items()}
        retained = {name: sum((own[name] for own in clients.values()), zero) for name, zero in task.zeros().items()}
        values = {
            f"test_{main}": on_test.get(main),
            f"retained_{main}": task.metrics(len(self.retained), retained).get(main),
            "lesson": self._main(model, self.lesson) if self.lesson else None,
            **(self._on_forgotten(model, self.forgotten) if self.forgotten else {}),
        }
        by_client = {c: task.metrics(len(self.by_client[c]), own).get(main) for c, own in clients.items()}
        return Measurements(_known(values), on_test, self.outputs(model), task.by_class(sums), _known(by_client))

    def _main(self, model: nn.Module, rows: Rows) -> float | None:
        return inference.metrics(self.task, model, rows).get(self.task.main_metric)

    def _on_forgotten(self, model: nn.Module, rows: Rows) -> dict[str, float | None]:
        task = self.task
        values = {
            f"forgotten_{task.main_metric}": self._main(model, rows),
            f"int8_{task.main_metric}": self._main(attacks.in_8_bits(model), rows),
        }
        if self.unseen:
            scores = attacks.fits(task, model, rows), attacks.fits(task, model, self.unseen)
            values["membership_auc"], values["membership_tpr"] = attacks.membership(*scores)
        if self.before:
            few = sample(rows, min(attacks.RELEARNING_ROWS, task.batch))
            old_loss = float(task.loss(inference.logits(self.before, few.x), few.y))
            values["relearning_steps"] = attacks.relearning_steps(task, model, few, old_loss, self.lr)
        if not task.schema.not_a_classifier:
            values["probe_accuracy"] = attacks.probe_accuracy(model, rows, self.retained)
        return values


def _known(values: Mapping[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in values.items() if value is not None}
