"""A numeric column's centre and scale: near enough to train on, and too coarse to show any row."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedunlearn.core.schema import Scaling
from fedunlearn.standalone.scaling import MAX_VALUE
from fedunlearn.standalone.scaling import MIN_ROWS as MIN_ROWS


def measure(values: NDArray[np.float64]) -> Scaling | None:
    """Measure one party's centre and scale. Its most extreme values are clipped first, so that no outlier shows.

    >>> measure(np.array([*range(40, 80), 1e9]))
    Scaling(centre=64.0, scale=16.0)
    """
    values = values[np.abs(values) < MAX_VALUE]
    if len(values) < MIN_ROWS:
        return None
    tail = max(2, len(values) // 100)
    low, high = np.partition(values, [tail, -tail - 1])[[tail, -tail - 1]]
    if low == high:  # a constant shows only its order of magnitude
        return _coarse(0, abs(low))
    inner = values.clip(low, high)
    return _coarse(inner.mean(), inner.std())


def combine(parts: Sequence[Scaling]) -> Scaling | None:
    """Combine parties' scalings by medians, so that one client with wild values leaves no lasting mark."""
    if not parts:
        return None
    centre = float(np.median([part.centre for part in parts]))
    return _coarse(centre, float(np.median([math.hypot(part.scale, part.centre - centre) for part in parts])))


def _coarse(centre: float, spread: float) -> Scaling | None:
    if spread < 1 / MAX_VALUE:
        return None
    scale = 2.0 ** round(math.log2(spread))
    return Scaling(centre=round(centre / scale) * scale, scale=scale)
