"""FedQUIT (Mora et al., 2024): the leaving client distils from a teacher that does not know the true class."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedunlearn.strategies.unlearners.rivals.base import Lab, Rival


@dataclass
class FedQUIT(Rival):
    name = "fedquit"
    needs_leaver = needs_classes = True
    lr: float = 3e-3
    recovery: float = 1 / 3

    def forget(self, lab: Lab) -> Tensor:
        return lab.train(lab.at_leaver(distil, lab.weights, lr=self.lr), lab.share(self.recovery))


def distil(model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]], _: Tensor, lr: float) -> None:
    teacher = copy.deepcopy(model).eval().requires_grad_(False)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr)
    for x, y in batches:
        logits = teacher(x)
        target = logits.scatter(1, y[:, None], logits.amin(1, keepdim=True)).softmax(1)
        optimizer.zero_grad()
        F.cross_entropy(model(x), target).backward()
        optimizer.step()
