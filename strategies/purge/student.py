"""A student's training, as a job that can run in any of the server's processes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fedunlearn.core import seeding
from fedunlearn.methods.purge.ensemble import MEAN_LABEL
from fedunlearn.methods.purge.learner import Learner
from fedunlearn.models.building import build_to_train
from fedunlearn.settings.run_config import RunConfig
from fedunlearn.system import compute


@dataclass(frozen=True)
class StudentJob:
    config: RunConfig
    student: int
    x: Tensor
    targets: Tensor
    keys: seeding.Keys
    """These three are the shard's rows without its gaps, in the order of their slices."""
    ends: Sequence[int]
    """For each slice, how many rows there are up to its end."""
    epochs: Sequence[int]
    slices: range
    """The slices to train now."""
    start: Mapping[str, Tensor] | None
    """The checkpoint before the first of them."""

    def __call__(self) -> list[dict[str, Tensor]]:
        return list(self.checkpoints())

    def checkpoints(self) -> Iterator[dict[str, Tensor]]:
        settings = self.config.settings
        with compute.reproducible(settings):
            build = partial(build_to_train, self.config, settings.model.name)
            learner = Learner(build, self.config.data.shape, settings.purge, settings.seed, "student", self.student)
            if self.start:
                learner.restore(self.start)
            for number in self.slices:
                rows, last = slice(self.ends[number]), number == len(self.ends) - 1
                x, targets, keys = self.x[rows], self.targets[rows], self.keys[rows]
                learner.fit(number, self.epochs[number], x, targets, keys, self._soften)
                yield learner.checkpoint(last) | ({MEAN_LABEL: self._mean_label()} if last else {})

    def _soften(self, logits: Tensor) -> Tensor:
        return logits / self.config.settings.purge.temperature

    def _mean_label(self) -> Tensor:
        classes = self.targets.shape[1]
        return self.targets.mean(0) if self.config.settings.purge.corrections else torch.ones(classes) / classes
