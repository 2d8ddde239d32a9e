"""Negative preference optimisation (Zhang et al., 2024): an ascent that fades as an answer becomes unlikely.

    loss = -2/β · log σ(-β · log(p(answer) / p₀(answer)))

`p₀` is the model from before the request. The retained clients train beside it, as in gradient difference.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedunlearn.core import tokens
from fedunlearn.core.state_dicts import FlatModel
from fedunlearn.strategies.unlearners.rivals.ascent import GradientDifference, minimise
from fedunlearn.strategies.unlearners.rivals.base import Lab
from fedunlearn.tasks.language_model import token_losses


@dataclass
class NPO(GradientDifference):
    name = "npo"
    beta: float = 0.1

    def at_holders(self, lab: Lab, weights: Tensor) -> Tensor:
        return lab.at_holders(disprefer, weights, lab.weights, step=self.step, beta=self.beta)


def disprefer(model: nn.Module, batches: Any, before: Tensor, step: float, beta: float) -> None:
    def surprise(rows: Tensor) -> Tensor:
        return torch.stack([own.sum() for own in tokens.by_row(token_losses(model(rows), rows), rows)])

    flat = FlatModel(model, batches.site.config.layout)
    now = flat.vector()
    flat.load(before)
    with torch.no_grad():
        items = [(rows, surprise(rows)) for rows, _ in batches]
    flat.load(now)
    minimise(model, batches, step, items, lambda x, old: -2 / beta * F.logsigmoid(beta * (surprise(x) - old)).mean())
