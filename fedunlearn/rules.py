"""Server rules: how a round's updates move the global model. Training and the sweep run the same one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedunlearn.lmcleaner.propagation import Point, Rule
from fedunlearn.models.layout import Layout
from fedunlearn.models.state import settle


def server_rule(layout: Layout, rows: Sequence[int]) -> Rule:
    """The step for a round whose clients hold `rows`. A round with nobody in it changes nothing."""

    def step(point: Point, updates: Tensor) -> Point:
        return Point(settle(point.weights + weighted_mean(updates, rows), layout)) if rows else point

    return step


def weighted_mean(updates: Tensor, rows: Sequence[int]) -> Tensor:
    """
    >>> weighted_mean(torch.tensor([[4.0], [8.0]]), rows=[3, 1])
    tensor([5.])
    """
    mean, total = torch.zeros_like(updates[0]), sum(rows)
    for update, count in zip(updates, rows, strict=True):
        mean.add_(update, alpha=count / total)
    return mean
