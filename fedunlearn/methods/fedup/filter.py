"""The filter, its training, and the model that it sits in."""

import copy
from collections.abc import Collection, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedunlearn.core.features import FeatureSplit, Overlaid, rewrite_input
from fedunlearn.core.optimizer_settings import Local
from fedunlearn.core.optimizers import optimizer
from fedunlearn.methods.fedup.mixture import Mixture

BOTTLENECK, STEPS, BATCH = 32, 150, 256
ADAM = Local(optimizer="adam", lr=0.003)
MASKED = -1e4
"""A logit whose probability is zero in any precision."""


def filtered(features: Tensor, down: Tensor, up: Tensor) -> Tensor:
    """Add a bottleneck to the identity. It starts by changing nothing, and suits features of either sign."""
    return features + (F.relu(features.flatten(1).float() @ down) @ up).view_as(features).to(features.dtype)


def train_filter(split: FeatureSplit, mixture: Mixture, hidden: Collection[int], seed: int) -> dict[str, Tensor]:
    """Train a filter on half cross-entropy through the frozen classifier, and half squared error to the input.

    Samples of a `hidden` class get random other labels, and pushed ones the classifier's next best answer. The noisier
    the centroids, the more the labels give way to its own answers, so that noise cannot damage what it cannot improve.
    """
    generator, device = torch.Generator().manual_seed(seed), split.example.device
    width, scale = mixture.means.shape[1], float(mixture.shares @ mixture.means.norm(dim=1))
    down = (torch.randn(width, BOTTLENECK, generator=generator) / width**0.5).to(device).requires_grad_()
    up = torch.zeros(BOTTLENECK, width, device=device, requires_grad=True)
    update = optimizer([down, up], ADAM)
    split.model.requires_grad_(False)
    for _ in range(STEPS):
        features, labels, pushed = (tensor.to(device) for tensor in mixture.draw(BATCH, generator))
        target = _targets(split.classify(features), labels, pushed, hidden, mixture.trust**2)
        moved = filtered(features, down, up)
        loss = F.cross_entropy(split.classify(moved), target) + (moved - features).square().sum(1).mean() / scale**2
        update(torch.autograd.grad(loss / 2, [down, up]))
    return {"down": down.detach(), "up": up.detach()}


def _targets(scores: Tensor, labels: Tensor, pushed: Tensor, hidden: Collection[int], trust: float) -> Tensor:
    shown = torch.ones(scores.shape[1], device=scores.device)
    shown[list(hidden)] = 0
    own = scores.masked_fill(shown == 0, MASKED).softmax(1)
    told = torch.where(shown[labels, None] == 1, F.one_hot(labels, len(shown)), shown / shown.sum())
    next_best = scores.masked_fill(shown == 0, MASKED).scatter(1, labels[:, None], MASKED).softmax(1)
    return torch.lerp(own, torch.where(pushed[:, None], next_best, told), trust)


class Filtered(Overlaid):
    """A model with a filter. The base's tensors lie under `base.`, so no loader can mistake this for the bare model."""

    hidden: Tensor
    down: Tensor
    up: Tensor

    def __init__(self, base: nn.Module, tensors: Mapping[str, Tensor], split: str | None) -> None:
        super().__init__()
        self.base = base
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.clone())
        self._hook = None if split is None else rewrite_input(base.get_submodule(split), self._filter)

    def unfiltered(self) -> nn.Module:
        clone = copy.deepcopy(self)
        if clone._hook:
            clone._hook.remove()
        return clone.base

    def forward(self, x: Tensor) -> Tensor:
        scores: Tensor = self.base(x)
        return scores.masked_fill(self.hidden, MASKED)

    def _filter(self, features: Tensor) -> Tensor:
        return filtered(features, self.down, self.up)
