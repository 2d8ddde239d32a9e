"""Any number of labels for each row. Outputs are a logit for each label, and targets are 0 or 1 for each."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from fedunlearn.core.schema import Label, Schema
from fedunlearn.core.task import Sum, Sums, Task
from fedunlearn.data import label_sets, labels
from fedunlearn.data.targets import UNLISTED, Targets
from fedunlearn.errors import Refused
from fedunlearn.settings.definition import Settings
from fedunlearn.standalone.table import Table
from fedunlearn.tasks import counts
from fedunlearn.tasks.classification import categorical_kl


class LabelSetTargets(Targets):
    lists_classes = True

    def refuse_doubts(self, tables: Sequence[Table], settings: Settings) -> None:
        if not settings.data.classes:
            for table in tables:
                label_sets.refuse_doubts(table)

    def labels(self, table: Table) -> Sequence[Label]:
        return label_sets.of(table)[0]

    def encode(self, table: Table, schema: Schema) -> NDArray[Any]:
        y = np.zeros((len(table), schema.outputs), np.float32)
        if not len(table):
            return y
        names, has = label_sets.of(table)
        if labels.required(table).ndim > 1 and len(names) < schema.outputs:
            raise Refused(f"{table.origin} has {len(names)} columns of labels, but this run has {schema.outputs}.")
        places = labels.places(names, schema)
        y[:, places[places != UNLISTED]] = has[:, places != UNLISTED]
        y[has[:, places == UNLISTED].any(1)] = UNLISTED
        return y

    def strata(self, table: Table) -> NDArray[Any]:
        """Group rows by their rarest label."""
        has = label_sets.of(table)[1]
        rarest_first = has[:, has.sum(0).argsort(kind="stable")]
        return np.asarray(np.c_[rarest_first, np.ones(len(has), bool)].argmax(1))


class MultiLabel(Task):
    targets = LabelSetTargets()
    main_metric = "micro_f1"
    endings = ("sigmoid",)

    @property
    def summed(self) -> Mapping[str, Sum]:
        each = self.schema.outputs
        return {"exact": Sum(), "confusion": Sum((each, 4)), "scores": Sum((each, 2 * counts.bins(each)))}

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Sum over the labels, so that a label is learnt as fast however many others there are."""
        return F.binary_cross_entropy_with_logits(outputs, targets, reduction="sum") / len(targets)

    def sums(self, outputs: Tensor, targets: Tensor) -> Sums:
        said, true = outputs > 0, targets > 0
        confusion = torch.stack([said & true, said & ~true, ~said & true, ~said & ~true], 2).sum(0)
        return {
            "exact": (said == true).all(1).sum(),
            "confusion": confusion,
            "scores": counts.histograms(outputs, true),
        }

    def metrics(self, rows: int, sums: Sums) -> dict[str, float]:
        hits, extra, missed, absent = sums["confusion"].T
        return counts.means(
            accuracy=sums["exact"][None] / rows,
            balanced_accuracy=(hits / (hits + missed) + absent / (absent + extra)) / 2,
            auc=counts.auc(sums["scores"]),
            f1=counts.f1(hits, extra, missed),
            micro_f1=counts.f1(hits.sum(), extra.sum(), missed.sum())[None],
        )

    def by_class(self, sums: Sums) -> dict[str, float]:
        return counts.named(self.schema.classes, counts.f1(*sums["confusion"].T[:3]))

    def divergence(self, outputs: Tensor, reference: Tensor) -> float:
        """Average the KL over the labels, each of which is there or not."""
        return categorical_kl(*(torch.stack([torch.zeros_like(s), s], 1) for s in (outputs, reference)))

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def biased(self, targets: Tensor) -> Tensor:
        """Give every row the first label."""
        return targets.index_fill(1, torch.tensor([0]), 1)
