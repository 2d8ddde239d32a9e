"""Keep the linear response from expanding `v`, and estimate the error of a truncated correction."""

import math
from dataclasses import dataclass

from fedunlearn.online.log import Entry

C = 2.0
"""If no step expands `v`, a frozen `v` and the true one are at most `2‖v‖` apart."""


def stabilise(vv: float, vh: float, hh: float, rate: float, damping: float) -> tuple[float, float]:
    """The least `λ ≥ damping` and the largest `a ≤ 1` for which `‖v - η a (h + λ v)‖ ≤ ‖v‖`, where `h = H v`.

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
    """The `η` at which this step overshoots as plain descent would. Adam and clipping cannot run away."""
    if entry.max_norm is not None or "momentum" not in entry.groups[0]:
        return 0.0
    rate: float = min(float(group["lr"]) * (1 - group["dampening"]) / (1 + group["momentum"]) for group in entry.groups)
    return rate


@dataclass
class Decay:
    """The sizes of `v` along a correction.

    With momentum the nudge arrives over many steps, so `‖v0‖` is the peak. `γ` is the mean rate that takes it
    to the largest `v` that was carried without curvature, or else to the last one.
    """

    peak: float = 0.0
    frozen: float = 0.0
    steps: int = 0

    def record(self, size: float, *, carried_with_curvature: bool) -> None:
        self.peak = max(self.peak, size)
        if carried_with_curvature:
            self.steps += 1
        else:
            self.frozen = max(self.frozen, size)

    @property
    def gamma(self) -> float:
        return float((self.frozen / self.peak) ** (1 / self.steps)) if self.steps else 1.0

    @property
    def bound(self) -> float:
        return C * self.gamma**self.steps * self.peak
