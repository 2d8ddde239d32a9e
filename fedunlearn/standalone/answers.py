"""What a model predicts, in the user's own terms and as a file."""

import csv
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .schema import Encoding

SUFFIXES = (".npy", ".csv")


@dataclass(frozen=True)
class Predictions:
    probabilities: NDArray[np.float32]
    """Rows × the schema's classes."""
    schema: Encoding = field(repr=False)
    ids: NDArray[np.str_] | None = None
    """The rows' record ids, where they have any."""

    @property
    def labels(self) -> list[int | str]:
        return [self.schema.classes[best] for best in self.probabilities.argmax(1).tolist()]

    def save(self, path: Path) -> None:
        """Write a `.npy` or a CSV file."""
        if path.suffix.lower() == ".npy":
            with path.open("wb") as array:
                np.save(array, self.probabilities)
            return
        with path.open("w", newline="", encoding="utf-8") as file:
            self.write_csv(file)

    def write_csv(self, file: TextIO) -> None:
        """Write each row's record id if it has one, its label, and the probability of each class."""
        columns: list[list[Any]] = [["prediction", *map(as_cell, self.labels)]]
        for label, values in zip(self.schema.classes, self.probabilities.T, strict=True):
            columns.append([as_cell(label), *pa.array(values).cast(pa.string()).to_pylist()])
        if self.ids is not None:
            columns.insert(0, ["id", *map(as_cell, self.ids.tolist())])
        csv.writer(file).writerows(zip(*columns, strict=True))


def as_cell(value: int | str) -> int | str:
    """Mark as text any text that a spreadsheet would run as a formula.

    >>> as_cell("=1+1"), as_cell(-1)
    ("'=1+1", -1)
    """
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value
