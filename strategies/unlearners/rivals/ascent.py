"""Gradient ascent (Jang et al., 2023) and gradient difference (Liu et al., 2022), for language models.

In each round, those who hold the forgotten text climb its loss for an epoch. With a difference, the retained clients
also train as usual, and the two updates count equally.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedunlearn.core.optimizers import optimizer
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.request import Request
from fedunlearn.strategies.unlearners.rivals.base import Lab, Rival


@dataclass
class GradientAscent(Rival):
    name = "gradient-ascent"
    needs_holders = True
    step: float = 0.25
    """The learning rate on the forgotten text, as a share of training's."""
    unlearning: float = 1 / 8
    """The rounds, as a share of the run's."""

    def refusal(self, folder: RunFolder, request: Request) -> str | None:
        return super().refusal(folder, request) if folder.config.data.generates else "it serves only language models."

    def forget(self, lab: Lab) -> Tensor:
        weights = lab.weights
        for _ in range(lab.share(self.unlearning)):
            weights = self.unlearning_round(lab, weights)
        return weights

    def unlearning_round(self, lab: Lab, weights: Tensor) -> Tensor:
        return self.at_holders(lab, weights)

    def at_holders(self, lab: Lab, weights: Tensor) -> Tensor:
        return lab.at_holders(climb, weights, step=self.step)


@dataclass
class GradientDifference(GradientAscent):
    name = "gradient-difference"

    def unlearning_round(self, lab: Lab, weights: Tensor) -> Tensor:
        return (self.at_holders(lab, weights) + lab.round(weights).end.weights) / 2


def climb(model: nn.Module, batches: Any, _: Tensor, step: float) -> None:
    loss = batches.site.config.loss()
    minimise(model, batches, step, batches, lambda x, y: -loss(model(x), y))


def minimise(
    model: nn.Module, batches: Any, step: float, items: Iterable[tuple[Tensor, ...]], loss: Callable[..., Tensor]
) -> None:
    """Take a step of the run's local optimiser on the loss of each item."""
    local, parameters = batches.site.settings.local, [p for p in model.parameters() if p.requires_grad]
    update = optimizer(list(parameters), local.model_copy(update={"lr": step * local.lr}))
    for item in items:
        update(torch.autograd.grad(loss(*item), parameters, allow_unused=True))
