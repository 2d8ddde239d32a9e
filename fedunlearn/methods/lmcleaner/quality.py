"""Signs of how a correction went. They need no retrain and no forgotten data."""

from collections.abc import Mapping

from torch import Tensor

from fedunlearn.methods.lmcleaner.constants import ERROR_KEPT, LAST_ROUNDS, LOSS_FLOOR, MIN_SHARE, SLOWED


def loss_ratio(
    rows: Mapping[str, int], now: Mapping[str, float | None], logged: Mapping[str, float | None]
) -> float | None:
    """Divide the clients' training loss in a round that was run again by what they logged on the same batches.

    >>> loss_ratio({"a": 1, "b": 9}, now={"a": 0.3, "b": None}, logged={"a": 0.1, "b": None})
    2.0
    """
    pairs = [(rows[c], new, old) for c, new in now.items() if new is not None and (old := logged[c]) is not None]
    before = sum(count * (abs(old) + LOSS_FLOOR) for count, _, old in pairs)
    return round(1 + sum(count * (new - old) for count, new, old in pairs) / before, 4) if pairs else None


def estimated_kl(of_a_probe: float, rounds: int, probes: int, real_rounds: int, agreement: float) -> float:
    """Estimate the KL divergence from a retrain. Each shifted round adds a little of a probe's error.

    More probes a round average them out, the first real rounds damp them, and chaos (low agreement) makes them grow.
    """
    damping = probes / rounds * min(LAST_ROUNDS, max(1, real_rounds)) * max(MIN_SHARE, agreement) ** 2
    return ERROR_KEPT * rounds * of_a_probe / damping


def has_slowed(start: Tensor, middle: Tensor, end: Tensor) -> bool:
    """Say whether training slowed down, given its weights at those three times."""
    return bool((end - middle).norm() <= SLOWED * (middle - start).norm())


def guessed_share(guessed: Tensor | None, start: Tensor, end: Tensor) -> float:
    """Measure what a model of curvature supplied to a sweep, as a share of training's move from `start` to `end`."""
    moved = float((end - start).norm())
    return float(guessed[: len(end)].norm()) / moved if guessed is not None and moved else 0.0
