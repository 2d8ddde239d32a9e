"""Dealing one data set out to simulated clients."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Parts = list[NDArray[np.intp]]


def iid(rows: int, clients: int, rng: np.random.Generator) -> Parts:
    return [np.sort(part) for part in np.array_split(rng.permutation(rows), clients)]


def dirichlet(labels: NDArray[Any], clients: int, alpha: float, rng: np.random.Generator) -> Parts:
    """Share each class out in Dirichlet proportions. A small `alpha` leaves some clients empty."""
    owner = np.empty(len(labels), np.intp)
    for label in np.unique(labels):
        rows = rng.permutation(np.flatnonzero(labels == label))
        shares = np.cumsum(rng.dirichlet(np.full(clients, alpha)))[:-1]
        owner[rows] = np.searchsorted(shares, (np.arange(len(rows)) + 0.5) / len(rows))
    return np.split(np.argsort(owner, kind="stable"), np.cumsum(np.bincount(owner, minlength=clients))[:-1])
