"""A numeric column as a model's input."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .schema import Scale

MIN_ROWS = 10
"""A party with fewer values says nothing about them."""
LINEAR = 4.0
MAX_VALUE = 1e100


def apply(values: NDArray[np.float64], scaling: Scale | None) -> NDArray[Any]:
    """Scale values. A missing one becomes the centre. Far ones grow as a logarithm, so none makes training diverge.

    >>> from types import SimpleNamespace
    >>> apply(np.array([12, np.nan, 1e6]), SimpleNamespace(centre=8, scale=4)).round(1).tolist()
    [1.0, 0.0, 16.4]
    """
    centre, scale = (scaling.centre, scaling.scale) if scaling else (0.0, 1.0)
    z: NDArray[np.float64] = (values.clip(-MAX_VALUE, MAX_VALUE) - centre) / scale
    z[np.isnan(z)] = 0
    far = np.abs(z) > LINEAR
    z[far] = np.sign(z[far]) * (LINEAR + np.log1p(np.abs(z[far]) - LINEAR))
    return z
