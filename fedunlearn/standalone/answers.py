"""What a model predicts, in the user's own terms and as a file."""

import csv
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .errors import Refused
from .label_lists import SEPARATOR
from .schema import Encoding

SUFFIXES = (".npy", ".csv")


def _one_class(values: NDArray[Any], schema: Encoding) -> list[Any]:
    return list(np.array(schema.classes, object)[values.argmax(1)].tolist())


def _several(values: NDArray[Any], schema: Encoding) -> list[Any]:
    return [list(compress(schema.classes, row)) for row in values > 0.5]


@dataclass(frozen=True)
class Form:
    """How a task's predictions are read."""

    labels: Callable[[NDArray[Any], Encoding], list[Any]]
    meaning: str
    suffixes: tuple[str, ...] = SUFFIXES


FORMS = {
    "classification": Form(_one_class, "each row's label, and the probability of each class"),
    "multi-label": Form(_several, "each row's labels, and the probability of each label"),
    "regression": Form(lambda values, _: values.tolist(), "each row's numbers, in the units of the training data"),
    "segmentation": Form(_one_class, "the probability of each class at each pixel", (".npy",)),
    "language-model": Form(lambda values, _: values.tolist(), "the text that follows each prompt"),
}


def suffixes(schema: Encoding) -> tuple[str, ...]:
    return FORMS[schema.task].suffixes


@dataclass(frozen=True)
class Predictions:
    values: NDArray[Any]
    """Probabilities, with the schema's classes along the second axis; a regression's numbers; or generated texts."""
    schema: Encoding = field(repr=False)
    ids: NDArray[np.str_] | None = None
    """The rows' record ids, where they have any."""

    @property
    def probabilities(self) -> NDArray[np.float32]:
        if not self.schema.classes:
            raise Refused("only a model with classes gives probabilities. This one's answers are in `values`.")
        return self.values

    @property
    def labels(self) -> list[Any]:
        """Each row's answer: its class, its list of labels, its numbers, its mask, or its text."""
        return FORMS[self.schema.task].labels(self.values, self.schema)

    def save(self, path: Path) -> None:
        """Write a `.npy` or a CSV file."""
        if path.suffix.lower() == ".npy":
            with path.open("wb") as array:
                np.save(array, self.values)
            return
        with path.open("w", newline="", encoding="utf-8") as file:
            self.write_csv(file)

    def write_csv(self, file: TextIO) -> None:
        """Write each row's record id if it has one, and then its labels and probabilities, or its numbers."""
        schema, columns = self.schema, list[list[Any]]()
        names = schema.classes or [target.name for target in schema.targets]
        if is_text := self.values.dtype.kind == "U":
            names = []
        if schema.classes or is_text:
            cells = (SEPARATOR.join(map(str, own)) if isinstance(own, list) else own for own in self.labels)
            columns.append(["prediction", *map(as_cell, cells)])
        elif len(names) == 1:
            names = ["prediction"]
        for name, values in zip(names, self.values.reshape(-1, len(names)).T if names else (), strict=True):
            columns.append([as_cell(name), *pa.array(values).cast(pa.string()).to_pylist()])
        if self.ids is not None:
            columns.insert(0, ["id", *map(as_cell, self.ids.tolist())])
        csv.writer(file).writerows(zip(*columns, strict=True))


def as_cell(value: int | str) -> int | str:
    """Mark as text any text that a spreadsheet would run as a formula.

    >>> as_cell("=1+1"), as_cell(-1)
    ("'=1+1", -1)
    """
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value
