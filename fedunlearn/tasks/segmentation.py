"""A class for each pixel. Outputs are logits, classes × height × width, and targets are positions in the class list."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from fedunlearn.core.schema import Label, Schema, channels_first
from fedunlearn.core.task import Sum, Sums, Task
from fedunlearn.data import labels, masks
from fedunlearn.data.targets import Targets
from fedunlearn.errors import Refused
from fedunlearn.settings.definition import Settings
from fedunlearn.standalone.table import Table
from fedunlearn.tasks import counts
from fedunlearn.tasks.classification import categorical_kl

MAX_CLASSES = 200
"""Masks with more values are more likely pictures, or have been blurred by resizing or by JPEG."""


class MaskTargets(Targets):
    lists_classes = True

    def classes(self, table: Table, settings: Settings) -> Sequence[Label]:
        if len(found := self.labels(table)) > MAX_CLASSES:
            raise Refused(
                f"{table.origin} has masks with {len(found)} different values. A mask holds each pixel's class, so "
                "save it without smoothing; or list the classes in data.classes."
            )
        return found

    def labels(self, table: Table) -> Sequence[Label]:
        return sorted({value for mask in masks.each(table) for value in np.unique(mask).tolist()})

    def agree(self, agreed: Schema, parts: Sequence[tuple[str, Schema]], settings: Settings) -> Schema:
        if len(agreed.shape) < 2 or agreed.columns:
            raise Refused(f'task = "segmentation" needs images, but rows have shape {agreed.shape}.')
        return agreed

    def encode(self, table: Table, schema: Schema) -> NDArray[Any]:
        y = np.empty((len(table), *_sides(schema)), np.int64)
        for row, mask in enumerate(masks.each(table, _sides(schema)) if len(table) else ()):
            values, which = np.unique(mask, return_inverse=True)
            y[row] = labels.places(values.tolist(), schema)[which].reshape(mask.shape)
        return y

    def strata(self, table: Table) -> NDArray[Any]:
        """Group images by the highest class in them."""
        return np.array([mask.max() for mask in masks.each(table)])


class Segmentation(Task):
    targets = MaskTargets()
    main_metric = "dice"
    endings = ("softmax", "sigmoid")

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.schema.outputs, *_sides(self.schema))

    @property
    def summed(self) -> Mapping[str, Sum]:
        return {"confusion": Sum((3, self.schema.outputs), math.prod(_sides(self.schema)))}

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # On a GPU, torch's loss over images has no deterministic form.
        return F.cross_entropy(outputs.movedim(1, -1).flatten(0, -2), targets.flatten())

    def sums(self, outputs: Tensor, targets: Tensor) -> Sums:
        return {"confusion": counts.confusion(outputs.argmax(1), targets, self.schema.outputs)}

    def metrics(self, rows: int, sums: Sums) -> dict[str, float]:
        """Dice and IoU are over all pixels together, and leave out the background, which is the class 0."""
        right = sums["confusion"][0].sum() / (rows * math.prod(_sides(self.schema)))
        hits, extra, missed = sums["confusion"][:, [str(label) != "0" for label in self.schema.classes]]
        overlap = hits / (hits + extra + missed)
        return counts.means(dice=counts.f1(hits, extra, missed), iou=overlap, pixel_accuracy=right[None])

    def by_class(self, sums: Sums) -> dict[str, float]:
        return counts.named(self.schema.classes, counts.f1(*sums["confusion"]))

    def divergence(self, outputs: Tensor, reference: Tensor) -> float:
        return categorical_kl(outputs, reference)

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)

    def biased(self, targets: Tensor) -> Tensor:
        """Draw every outline a pixel too wide."""
        return F.max_pool2d(targets.float(), 3, stride=1, padding=1).long()


def _sides(schema: Schema) -> tuple[int, ...]:
    return channels_first(schema.shape)[1:]
