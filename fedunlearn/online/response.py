"""Estimates by curvature how a logged gradient changes when the weights are shifted by `v`, without expanding `v`."""

import math
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from fedunlearn.methods.lmcleaner.propagation import Response
from fedunlearn.online.audit import Audit
from fedunlearn.online.derivatives import Derivatives
from fedunlearn.online.log import Entry
from fedunlearn.online.settings import CorrectionSettings

C = 2.0
"""If no step expands `v`, a frozen `v` and the true one are at most `2‖v‖` apart."""
_DECAYED = 1e-4


@dataclass
class LinearResponse:
    """Computes `(H + λI) v` for the steps of one pass, in order, and nothing past the horizon."""

    derivatives: Derivatives
    settings: CorrectionSettings
    deleted_steps: tuple[int, ...]
    peak: float = 0.0
    frozen: float = 0.0
    """The size of the largest `v` that was carried without curvature."""
    steps: int = 0
    """The steps that used curvature."""
    calls: int = 0
    damping: float = 0.0
    damped_steps: int = 0
    _operators: Iterable[Response] = ()

    def __call__(self, entry: Entry, theta: Tensor, v: Tensor) -> Tensor:
        settings, ranks = self.settings, self.derivatives.training.ranks
        size = ranks.norm(v)
        wanted = C * size > settings.tolerance and size > _DECAYED * self.peak
        wanted = wanted and within_horizon(entry.step, self.deleted_steps, settings.horizon)
        self.peak = max(self.peak, size)
        if not wanted:
            self.frozen = max(self.frozen, size)
            return torch.zeros_like(v)
        self._build(entry, theta, v)
        self.steps += 1
        h = self.derivatives.product(self._operators, v) / len(self._nodes)
        dot = ranks.dot
        damping, share = stabilise(size**2, dot(v, h), dot(h, h), overshoot_rate(entry), settings.damping)
        self.damping = max(self.damping, damping)
        self.damped_steps += damping > settings.damping or share < 1
        return share * (h + damping * v)

    def report(self, audit: Audit) -> Audit:
        """Add to a correction's record what curvature cost, and an estimate of the error that is left.

        With momentum the change arrives over many steps, so `‖v0‖` is the peak. `γ` is the mean rate that takes it
        to the largest `v` that was carried without curvature, or else to the last one.
        """
        peak, frozen = max(self.peak, audit.norm), max(self.frozen, audit.norm)
        gamma = float((frozen / peak) ** (1 / self.steps)) if self.steps else 1.0
        return replace(
            audit,
            mode=self.settings.mode,
            curvature_calls=self.calls,
            horizon=self.steps,
            initial_norm=peak,
            gamma=gamma,
            bound=C * gamma**self.steps * peak,
            damping=self.damping,
            damped_steps=self.damped_steps,
        )

    def _build(self, entry: Entry, theta: Tensor, v: Tensor) -> None:
        cost = {"diag": self.settings.probes, "low_rank": self.settings.rank}.get(self.settings.mode)
        if cost is None or self.steps % self.settings.refresh == 0:
            curvature = partial(self.derivatives.curvature, self.settings.undamped, entry)
            operators = chain.from_iterable(curvature(theta + node * v, v) for node in self._nodes)
            self._operators = operators if cost is None else list(operators)
            self.calls += (cost or 1) * len(self._nodes)

    @property
    def _nodes(self) -> tuple[float, ...]:
        """Gauss's nodes, of equal weight, for `g(θ + v) - g(θ) = ∫ H(θ + t v) v dt` over [0, 1].

        `H(θ)` alone is right only to first order. The indefinite Hessian can run away with just one node.
        """
        return (0.5 - 12**-0.5, 0.5 + 12**-0.5) if self.settings.mode == "exact" else (0.5,)


def within_horizon(step: int, deleted_steps: tuple[int, ...], horizon: int) -> bool:
    """Say whether `step` is within `horizon` of the last deleted step, each of which shifts the weights afresh."""
    before = bisect_right(deleted_steps, step)
    return before > 0 and step - deleted_steps[before - 1] <= horizon


def stabilise(vv: float, vh: float, hh: float, rate: float, damping: float) -> tuple[float, float]:
    """Find the least `λ ≥ damping` and the largest `a ≤ 1` for which `‖v - η a (h + λ v)‖ ≤ ‖v‖`, where `h = H v`.

    It takes the inner products of `v` and `h`, and returns `(λ, a)`. Damping cures negative curvature:

    >>> stabilise(vv=1, vh=-3, hh=9, rate=0.1, damping=0)
    (3.0, 1.0)

    It would make an overshoot worse, so that is cured by a shorter step:

    >>> stabilise(vv=1, vh=40, hh=1600, rate=0.1, damping=0)
    (0, 0.5)
    """
    along = vh / vv
    across = max(hh / vv - along**2, 0.0)
    if (room := 1 - rate**2 * across) > 0:
        damping = max(damping, rate * across / (1 + math.sqrt(room)) - along)
        if rate * (along + damping) <= 1 + math.sqrt(room):
            return damping, 1.0
    along += damping
    return damping, max(2 * along / (rate * (along**2 + across)), 0.0)


def overshoot_rate(entry: Entry) -> float:
    """Give the `η` at which this step overshoots as plain descent would. Adam and clipping cannot run away."""
    if entry.max_norm is not None or "momentum" not in entry.groups[0]:
        return 0.0
    rate: float = min(float(group["lr"]) * (1 - group["dampening"]) / (1 + group["momentum"]) for group in entry.groups)
    return rate
