"""Partitioning one data set among simulated clients."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedunlearn.data.targets import targets_of
from fedunlearn.errors import Refused, suggest
from fedunlearn.settings.data import Data
from fedunlearn.settings.definition import Settings
from fedunlearn.standalone.table import Columns, Table

Positions = NDArray[np.intp]
Parts = list[Positions]


def assign_rows(table: Table, pool: Positions, settings: Settings, rng: np.random.Generator) -> dict[str, Positions]:
    """Partition the rows in `pool` among the clients."""
    data = settings.data
    if data.owner_column:
        return by_owner(table, pool, data)
    classes = targets_of(settings.task_name).strata(table)[pool] if len(table) else pool
    even = data.partition == "iid"
    parts = iid(len(pool), data.clients, rng) if even else dirichlet(classes, data.clients, data.alpha, rng)
    return {str(number): pool[part] for number, part in enumerate(parts)}


def by_owner(table: Table, pool: Positions, data: Data) -> dict[str, Positions]:
    """Give each row in `pool` to the client that the owner column names."""
    if table.owners is None:
        known = ["dirichlet", "iid", *(table.x.cells.column_names if isinstance(table.x, Columns) else ())]
        raise Refused(
            f'data.partition is "dirichlet", "iid" or a column, and {table.origin} has no column '
            f'"{data.owner_column}".{suggest(str(data.owner_column), known)}'
        )
    if (blank := table.owners == "").any():
        raise Refused(f'{table.place(blank.argmax())} belongs to no client: its "{data.owner_column}" is empty.')
    names, owner = np.unique(table.owners, return_inverse=True)
    return {str(name): pool[part] for name, part in zip(names, _grouped(owner[pool], len(names)), strict=True)}


def iid(rows: int, clients: int, rng: np.random.Generator) -> Parts:
    return [np.sort(part) for part in np.array_split(rng.permutation(rows), clients)]


def dirichlet(classes: NDArray[Any], clients: int, alpha: float, rng: np.random.Generator) -> Parts:
    """Share each class out in Dirichlet proportions. A small `alpha` leaves some clients empty."""
    owner = np.empty(len(classes), np.intp)
    for label in np.unique(classes):
        rows = rng.permutation(np.flatnonzero(classes == label))
        shares = np.cumsum(rng.dirichlet(np.full(clients, alpha)))[:-1]
        owner[rows] = np.searchsorted(shares, (np.arange(len(rows)) + 0.5) / len(rows))
    return _grouped(owner, clients)


def _grouped(owner: NDArray[np.intp], clients: int) -> Parts:
    return np.split(np.argsort(owner, kind="stable"), np.cumsum(np.bincount(owner, minlength=clients))[:-1])
