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
    numbered: bool = False
    """Whether the ids are row numbers."""

    @classmethod
    def of(
        cls, origin: str, x: NDArray[Any], y: NDArray[Any] | None = None, ids: NDArray[Any] | None = None
    ) -> "Table":
        if ids is None:
            return cls(origin, x, y, np.arange(len(x)).astype(f"U{len(str(len(x)))}"), numbered=True)
        return cls(origin, x, y, ids.astype(str))

    def __len__(self) -> int:
        return len(self.x)

    def take(self, rows: NDArray[Any] | slice) -> "Table":
        return replace(self, x=self.x[rows], y=None if self.y is None else self.y[rows], ids=self.ids[rows])


@dataclass(frozen=True)
class Contents:
    """What one file holds: rows, and perhaps a test split of its own."""

    rows: Table
    test: Table | None = None
