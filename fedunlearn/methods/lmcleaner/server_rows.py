"""Curvature from rows that the server holds: `J ≈ (I - η(H + λI))^steps`, averaged over a round's clients."""

import math
from collections import Counter
from collections.abc import Callable, Set
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from fedunlearn.core import seeding, state_dicts
from fedunlearn.core.optimizer_settings import Local
from fedunlearn.core.rows import Rows
from fedunlearn.core.trajectory import LogView
from fedunlearn.methods.lmcleaner.curvature import Curvature, Objective
from fedunlearn.methods.lmcleaner.propagation import Response

BATCH = 256


@dataclass(frozen=True)
class ServerRows:
    log: LogView
    trusted: Set[str]
    model: nn.Module
    rows: Rows
    curvature: Curvature
    local: Local
    loss: Callable[[Tensor, Tensor], Tensor]

    def known(self, rounds: range) -> bool:
        return True

    def during(self, segment: range) -> Callable[[int], Response]:
        return lambda number: partial(self._respond, number)

    def _respond(self, number: int, v: Tensor) -> Tensor:
        rows_by_steps: Counter[int] = Counter()
        for client, stats in self.log.cohort(number).items():
            if client in self.trusted:
                rows_by_steps[self.local.epochs * math.ceil(stats.rows / self.local.batch_size)] += stats.rows
        size, shift = self.log.layout.weights_size, -v  # statistics are estimated afresh, so theirs stays -v
        if not rows_by_steps or not v[:size].any():
            shift[:size] = 0
            return shift
        product, moved, velocity = self._product(number, v[:size]), v[:size], torch.zeros_like(v[:size])
        for step in range(1, max(rows_by_steps) + 1):
            velocity = self.local.momentum * velocity + product(moved) + self.local.weight_decay * moved
            moved = moved - self.local.lr * velocity
            shift[:size] += rows_by_steps[step] / rows_by_steps.total() * moved
        return shift

    def _product(self, number: int, v: Tensor) -> Response:
        """Make the curvature product where the round started, not at the present weights."""
        layout, theta = self.log.layout, self.log.checkpoint(number - 1).weights
        state_dicts.load(self.model, theta, layout)
        batch = self.rows.take(seeding.order(self.rows.keys, "curvature", number)[:BATCH])
        x, y = batch.x[:].to(v.device), batch.y.to(v.device)
        names = [spec.names[0] for spec in layout.weights]
        objective = Objective(self.model.eval(), names, lambda model: self.loss(model(x), y))
        return self.curvature.at(objective, theta[: len(v)], start=v, seed=number)
