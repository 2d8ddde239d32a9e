"""What a model is trained to do: its outputs, its loss, its metrics, and how far two models' outputs lie apart."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, cast

import torch
from torch import Tensor

from fedunlearn.core.schema import Schema
from fedunlearn.core.task_names import task_class
from fedunlearn.errors import Refused

BATCH, BATCH_VALUES = 256, 1 << 24
"""The most rows, and the most outputs, in a batch that is only measured."""
Sums = Mapping[str, Tensor]
"""Figures that add up over rows, and so over batches and sites. None is negative."""


@dataclass(frozen=True)
class Sum:
    """The form of one of a task's sums."""

    shape: tuple[int, ...] = ()
    most: float = 1.0
    """What a row can add to the entries along its last axis, together."""

    def bounded(self, claimed: Tensor, rows: int) -> Tensor:
        """Hold a site's figures to what so many rows could add up to.

        >>> Sum((2, 2)).bounded(torch.tensor([[1.0, 3.0], [50.0, 150.0]]), rows=4).tolist()
        [[1.0, 3.0], [2.0, 2.0]]
        """
        claimed = claimed.clamp(max=self.most * rows)
        return claimed * (self.most * rows / claimed.sum(-1, keepdim=True)).nan_to_num(1).clamp(max=1)


@dataclass(frozen=True)
class Task(ABC):
    """Its methods take one batch, since all rows' outputs may be too large to hold.

    A task also has `targets`, a `data.targets.Targets`, which makes them from users' files.
    """

    schema: Schema
    main_metric: ClassVar[str]
    """The metric that an audit compares with retraining's."""
    endings: ClassVar[tuple[str, ...]] = ()
    """What a user's model may end in, and have undone. Where a softmax may, one score can stand for two classes."""

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of the model's output for one row."""
        return (self.schema.outputs,)

    def shape_for(self, x: Tensor) -> tuple[int, ...]:
        """Give the shape of the model's output for a batch."""
        return len(x), *self.output_shape

    @property
    def batch(self) -> int:
        return max(1, min(BATCH, BATCH_VALUES // max(1, math.prod(self.output_shape))))

    @property
    @abstractmethod
    def summed(self) -> Mapping[str, Sum]:
        """The form of each of `sums`."""

    def zeros(self) -> dict[str, Tensor]:
        """Give the sums over no rows."""
        return {name: torch.zeros(form.shape, dtype=torch.float64) for name, form in self.summed.items()}

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Compute a batch's mean loss."""

    def lane_losses(self, outputs: Tensor, targets: Tensor, rows: Tensor) -> Tensor:
        """Compute the mean loss of each of several batches, over its first `rows`. The rest is padding."""
        lanes = zip(outputs.unbind(), targets, rows.tolist(), strict=True)
        return torch.stack([self.loss(own[:count], true[:count]) for own, true, count in lanes])

    @abstractmethod
    def sums(self, outputs: Tensor, targets: Tensor) -> Sums:
        """Sum the figures that the metrics need, so that sites can pool them without moving rows."""

    @abstractmethod
    def metrics(self, rows: int, sums: Sums) -> dict[str, float]:
        """Turn the sums over some rows into metrics. One that these rows do not define is left out."""

    @abstractmethod
    def divergence(self, outputs: Tensor, reference: Tensor) -> float:
        """Compute KL(reference ‖ outputs), on average over rows."""

    @abstractmethod
    def predictions(self, outputs: Tensor) -> Tensor:
        """Turn a model's outputs into what `predict` returns."""

    def by_class(self, sums: Sums) -> dict[str, float]:
        """Give the main metric for each class that some rows define it for, where the task has classes."""
        return {}

    def exported(self, outputs: Tensor) -> Tensor:
        """Turn a model's outputs into those of an exported program."""
        return outputs

    def fit(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Score how well each row is fitted, for membership attacks. Higher is better."""
        pairs = zip(outputs.split(1), targets.split(1), strict=True)
        return outputs.new_tensor([-float(self.loss(*pair)) for pair in pairs])

    def biased(self, targets: Tensor) -> Tensor:
        """Give the targets as a client with a bias would have recorded them."""
        raise Refused(f'the scenario "biased" does not serve task = "{self.schema.task}".')


def task_of(schema: Schema) -> Task:
    return cast(Task, task_class(schema.task)(schema))
