"""Curvature from rows that the server holds: `J ≈ (I - η(H + λI))^steps`, averaged over a round's clients."""

import math
from collections import Counter
from collections.abc import Callable, Set
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedunlearn import draws
from fedunlearn.data.rows import Rows
from fedunlearn.ledger.rounds import RoundLog
from fedunlearn.lmcleaner.curvature import Curvature, Objective
from fedunlearn.lmcleaner.propagation import Response
from fedunlearn.losses import Loss
from fedunlearn.models import state
from fedunlearn.settings.definition import Local

BATCH = 256


@dataclass(frozen=True)
class ServerRows:
    log: RoundLog
    trusted: Set[str]
    model: nn.Module
    rows: Rows
    curvature: Curvature
    local: Local
    loss: Loss = F.cross_entropy

    def known(self, rounds: range) -> bool:
        return True

    def during(self, segment: range) -> Callable[[int], Response]:
        return lambda number: partial(self._respond, number)

    def _respond(self, number: int, v: Tensor) -> Tensor:
        rows_by_steps: Counter[int] = Counter()
        for client, share in self.log.cohort(number).items():
            if client in self.trusted:
                rows_by_steps[self.local.epochs * math.ceil(share.rows / self.local.batch_size)] += share.rows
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
        """`H` is taken where the round started, not at today's weights."""
        layout, theta = self.log.layout, self.log.checkpoint(number - 1).weights
        state.load(self.model, theta, layout)
        batch = self.rows.take(draws.order(self.rows.keys, "curvature", number)[:BATCH])
        x, y = batch.x.to(v.device), batch.y.to(v.device)
        names = [slot.names[0] for slot in layout.weights]
        objective = Objective(self.model.eval(), names, lambda model: self.loss(model(x), y))
        return self.curvature.at(objective, theta[: len(v)], start=v, seed=number)
