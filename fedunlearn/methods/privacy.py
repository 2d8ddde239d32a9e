"""Calibrate and compose Gaussian noise. A multiplier is the standard deviation over the L2 sensitivity.

A Gaussian mechanism with multiplier `σ` is exactly `1/σ`-GDP, and such mechanisms compose exactly, by adding
`1/σ²`. So Opacus's (ε, δ) curve for GDP is tight at every ε, where the textbook formula needs ε < 1.
This holds without subsampling, and only where the sensitivity is a true bound. Steps on sampled rows are composed
by Opacus's Rényi accountant, which is a safe bound and not a tight one.
"""

import logging
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from fedunlearn.errors import Refused

MAX_EPSILON = 500.0
"""Past this, `exp(ε)` times a normal tail leaves the range of a float."""

_MARGIN = 1 + 1e-9  # covers the rounding in the curve itself, on the safe side


class Steps(NamedTuple):
    """Gaussian mechanisms, each on a sample that takes any row with probability `rate`."""

    multiplier: float
    rate: float
    number: int


def check_budget(epsilon: float, delta: float) -> None:
    """Refuse an (ε, δ) that no noise can be calibrated to. This does not import Opacus."""
    if not 0 < epsilon <= MAX_EPSILON:
        raise Refused(
            f"epsilon must be above 0 and at most {MAX_EPSILON:g}, not {epsilon}. "
            "Smaller is more private; 1 to 10 is usual."
        )
    _check_delta(delta)


def noise_multiplier(epsilon: float, delta: float) -> float:
    """Find the least multiplier at which one release is (ε, δ)-indistinguishable.

    >>> round(noise_multiplier(1.0, 1e-5), 3)
    3.731
    """
    check_budget(epsilon, delta)
    tail = _tail(delta)
    enough = (tail + math.sqrt(tail**2 + 2 * epsilon)) / (2 * epsilon)
    # A wider margin than `total_epsilon` adds, so that what is reported stays within what was asked.
    return _least(lambda sigma: _delta(epsilon, 1 / sigma) <= delta, enough) * _MARGIN**100


def total_epsilon(multipliers: Iterable[float], delta: float) -> float:
    """Compute the ε at δ of all these releases together, never below the exact figure.

    >>> round(total_epsilon([3.731, 3.731], 1e-5), 2)
    1.47
    """
    _check_delta(delta)
    sigmas = list(multipliers)
    if not all(sigma > 0 for sigma in sigmas):
        raise Refused(f"Every noise multiplier must be above 0, but they are {sigmas}.")
    mu = math.hypot(*(1 / sigma for sigma in sigmas))
    if mu == 0:
        return 0.0
    enough = mu * (mu / 2 + _tail(delta))
    return _MARGIN * _least(lambda epsilon: _delta(min(epsilon, MAX_EPSILON), mu) <= delta, enough)


def sampled_epsilon(history: Iterable[Steps], delta: float) -> float:
    """Bound the ε at δ of all these steps together, for one row added or removed.

    >>> round(sampled_epsilon([Steps(multiplier=1.1, rate=0.01, number=1000)], 1e-5), 2)
    1.71
    """
    _check_delta(delta)
    with importing_opacus():
        from opacus.accountants import RDPAccountant
        from opacus.accountants.analysis.rdp import get_privacy_spent
    orders = (*RDPAccountant.DEFAULT_ALPHAS, 128, 256)
    total = sum(steps.number * _renyi(steps.multiplier, steps.rate, orders) for steps in history)
    with warnings.catch_warnings(action="ignore"):  # that more orders might give a tighter bound
        return max(float(get_privacy_spent(orders=orders, rdp=total, delta=delta)[0]), 0.0)


@cache
def _renyi(multiplier: float, rate: float, orders: tuple[float, ...]) -> Any:
    """Compute one step's Rényi divergences. The accountant itself would do so again for each round."""
    with importing_opacus():
        from opacus.accountants.analysis.rdp import compute_rdp
    return compute_rdp(q=rate, noise_multiplier=multiplier, steps=1, orders=orders)


def _check_delta(delta: float) -> None:
    if not 0 < delta < 1:
        raise Refused(f"delta must lie strictly between 0 and 1, not {delta}. 1e-5 is usual.")


def _tail(delta: float) -> float:
    """Give a value that a normal variable exceeds with probability under δ, so `ε = μ²/2 + μ·tail` always suffices."""
    return math.sqrt(-2 * math.log(delta))


def _delta(epsilon: float, mu: float) -> float:
    return float(_curve()(eps=epsilon, mu=mu))


@cache
def _curve() -> Any:
    with importing_opacus():
        from opacus.accountants.analysis.gdp import delta_eps_mu
    return delta_eps_mu


@contextmanager
def importing_opacus() -> Iterator[None]:
    """Surround an import of Opacus, which takes over a second, and so is left until it is needed.

    It calls `logging.basicConfig` unless the root has a handler.
    """
    root, stand_in = logging.getLogger(), logging.NullHandler()
    root.addHandler(stand_in)
    try:
        yield
    finally:
        root.removeHandler(stand_in)


def _least(suffices: Callable[[float], bool], high: float) -> float:
    """Bisect below a `high` that suffices. A root finder could stop on the unsafe side of the root."""
    low = 0.0
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high
