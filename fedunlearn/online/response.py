"""Estimate by curvature how a logged gradient changes when the weights are shifted by `v`."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from fedunlearn.methods.lmcleaner.propagation import Response
from fedunlearn.online.derivatives import Derivatives
from fedunlearn.online.log import Entry
from fedunlearn.online.ranks import Ranks
from fedunlearn.online.settings import CorrectionSettings
from fedunlearn.online.stability import C, Decay, overshoot_rate, stabilise

_DECAYED = 1e-4


@dataclass
class LinearResponse:
    """`(H + λI) v` for the steps of one pass, in order, and nothing past the horizon."""

    derivatives: Derivatives
    ranks: Ranks
    settings: CorrectionSettings
    deleted_steps: tuple[int, ...]
    decay: Decay = field(default_factory=Decay)
    calls: int = 0
    damping: float = 0.0
    damped_steps: int = 0
    _operators: Iterable[Response] = ()

    def __call__(self, entry: Entry, theta: Tensor, v: Tensor) -> Tensor:
        settings, size = self.settings, self.ranks.norm(v)
        wanted = C * size > settings.tolerance and size > _DECAYED * self.decay.peak
        wanted = wanted and within_horizon(entry.step, self.deleted_steps, settings.horizon)
        if wanted:
            self._build(entry, theta, v)
        self.decay.record(size, carried_with_curvature=wanted)
        if not wanted:
            return torch.zeros_like(v)
        h = self.derivatives.product(self._operators, v) / len(self._nodes)
        dot = self.ranks.dot
        damping, share = stabilise(size**2, dot(v, h), dot(h, h), overshoot_rate(entry), settings.damping)
        self.damping = max(self.damping, damping)
        self.damped_steps += damping > settings.damping or share < 1
        return share * (h + damping * v)

    def _build(self, entry: Entry, theta: Tensor, v: Tensor) -> None:
        cost = {"diag": self.settings.probes, "low_rank": self.settings.rank}.get(self.settings.mode)
        if cost is None or self.decay.steps % self.settings.refresh == 0:
            curvature = partial(self.derivatives.curvature, self.settings.undamped, entry)
            operators = chain.from_iterable(curvature(theta + node * v, v) for node in self._nodes)
            self._operators = operators if cost is None else list(operators)
            self.calls += (cost or 1) * len(self._nodes)

    @property
    def _nodes(self) -> tuple[float, ...]:
        """`g(θ + v) - g(θ) = ∫ H(θ + t v) v dt` over [0, 1]; these are Gauss's nodes, of equal weight.

        `H(θ)` alone is right only to first order. The indefinite Hessian can run away with just one node.
        """
        return (0.5 - 12**-0.5, 0.5 + 12**-0.5) if self.settings.mode == "exact" else (0.5,)


def within_horizon(step: int, deleted_steps: tuple[int, ...], horizon: int) -> bool:
    """Each deleted step gives a fresh nudge, so the count starts again at it."""
    before = bisect_right(deleted_steps, step)
    return before > 0 and step - deleted_steps[before - 1] <= horizon
