"""One class for each row. Outputs are logits, and targets are positions in the class list."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from fedunlearn.core.schema import Label, Schema
from fedunlearn.core.task import Sum, Sums, Task
from fedunlearn.data import labels, lookalikes
from fedunlearn.data.targets import Targets
from fedunlearn.settings.definition import Settings
from fedunlearn.standalone.table import Table
from fedunlearn.tasks import counts


class ClassTargets(Targets):
    lists_classes = True

    def refuse_doubts(self, tables: Sequence[Table], settings: Settings) -> None:
        if not settings.task and not settings.data.classes:
            lookalikes.refuse(tables)

    def labels(self, table: Table) -> Sequence[Label]:
        return labels.distinct(table)[0]

    def classes(self, table: Table, settings: Settings) -> Sequence[Label]:
        found = self.labels(table)
        if not (settings.task and labels.are_numbers(found)):
            labels.refuse_names(table, found)
        return found

    def encode(self, table: Table, schema: Schema) -> NDArray[Any]:
        return labels.positions(table, schema)

    def strata(self, table: Table) -> NDArray[Any]:
        present, which = labels.distinct(table)
        rank = {str(label): place for place, label in enumerate(labels.class_list(present))}
        return np.asarray(np.array([rank[str(label)] for label in present], np.intp)[which])


class Classification(Task):
    targets = ClassTargets()
    main_metric = "accuracy"
    endings = ("softmax", "sigmoid")

    @property
    def summed(self) -> Mapping[str, Sum]:
        each = self.schema.outputs
        return {"confusion": Sum((3, each)), "scores": Sum((each, 2 * counts.bins(each)))}

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets)

    def lane_losses(self, outputs: Tensor, targets: Tensor, rows: Tensor) -> Tensor:
        shares = (torch.arange(targets.shape[1]) < rows[:, None]) / rows[:, None]
        losses = F.cross_entropy(outputs.flatten(0, 1), targets.flatten(), reduction="none")
        return (losses.view_as(shares) * shares.to(losses.device)).sum(1)

    def sums(self, outputs: Tensor, targets: Tensor) -> Sums:
        classes, log_odds = self.schema.outputs, outputs.double().softmax(1).logit()
        return {
            "confusion": counts.confusion(outputs.argmax(1), targets, classes),
            "scores": counts.histograms(log_odds, F.one_hot(targets, classes)),
        }

    def metrics(self, rows: int, sums: Sums) -> dict[str, float]:
        hits, extra, missed = sums["confusion"]
        return counts.means(
            accuracy=hits.sum()[None] / rows,
            balanced_accuracy=hits / (hits + missed),
            auc=counts.auc(sums["scores"]),
            f1=counts.f1(hits, extra, missed),
        )

    def by_class(self, sums: Sums) -> dict[str, float]:
        hits, _, missed = sums["confusion"]
        return counts.named(self.schema.classes, hits / (hits + missed))

    def divergence(self, outputs: Tensor, reference: Tensor) -> float:
        return categorical_kl(outputs, reference)

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def fit(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Compute the log-odds of the true class, which is the loss on a scale where it is about Gaussian."""
        true = targets[:, None]
        return outputs.gather(1, true)[:, 0] - outputs.scatter(1, true, -torch.inf).logsumexp(1)

    def biased(self, targets: Tensor) -> Tensor:
        """Give every row the first class."""
        return torch.zeros_like(targets)


def categorical_kl(outputs: Tensor, reference: Tensor) -> float:
    """Average KL(reference ‖ outputs), with classes along the second axis. A floor keeps a masked class finite.

    >>> round(categorical_kl(torch.tensor([[0.0, 0.0]]), torch.tensor([[9.0, -9.0]])), 3)
    0.693
    """
    ours, theirs = (s.double().softmax(1).clamp(min=1e-12).log() for s in (outputs, reference))
    return max(0.0, float(F.kl_div(ours, theirs, log_target=True, reduction="sum")) / ours[:, 0].numel())
