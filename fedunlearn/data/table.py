"""A file's contents as they were saved, before any schema is applied."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Table:
    origin: str
    """Where it came from, for error messages."""
    x: NDArray[Any]
    y: NDArray[Any] | None
    ids: NDArray[np.str_]
    """Each row's record id: the id column, or else its row number in the file."""

    def __len__(self) -> int:
        return len(self.x)

    def take(self, rows: NDArray[Any] | slice) -> "Table":
        return replace(self, x=self.x[rows], y=None if self.y is None else self.y[rows], ids=self.ids[rows])


@dataclass(frozen=True)
class Contents:
    """What one file holds: rows, and perhaps a test split of its own."""

    rows: Table
    test: Table | None = None


def row_numbers(count: int) -> NDArray[np.str_]:
    return np.arange(count).astype(f"U{len(str(count))}")
