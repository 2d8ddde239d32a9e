"""Reading a table's targets as numbers."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedunlearn.core.schema import plain
from fedunlearn.data import labels
from fedunlearn.errors import Refused
from fedunlearn.standalone import numbers
from fedunlearn.standalone.table import Columns, Table

LARGEST = 1e30
"""With room to spare in float32."""


def of(table: Table) -> dict[str, NDArray[np.float64]]:
    """Read each target's values, under its name. A row with none, or with text, is refused."""
    y = labels.required(table)
    if y.ndim > 2 or y.dtype.kind == "O":
        raise Refused(f'{table.origin} has an image for each row\'s target. For masks, set task = "segmentation".')
    columns = y.reshape(len(y), -1).T
    names = table.label_names or (["y"] if y.ndim == 1 else [f"y{number}" for number in range(len(columns))])
    names = names if len(names) == len(columns) else [f"{table.label}{number}" for number in range(len(columns))]
    found = {name: _values(table, name, column) for name, column in zip(names, columns, strict=True)}
    for name, values in found.items():
        if (bad := ~(np.abs(values) < LARGEST)).any():
            raise Refused(f'{table.place(bad.argmax())} has no finite number for "{name}". Add one, or remove the row.')
    return found


def _values(table: Table, name: str, column: NDArray[Any]) -> NDArray[np.float64]:
    if column.dtype.kind in "biuf":
        return column.astype(np.float64)
    cells = table.x.by_name.get(plain(name)) if isinstance(table.x, Columns) else None
    if cells is None or not pa.types.is_floating(cells.type):  # or else it was read with the file's decimal mark
        texts = pa.chunked_array([pa.array(column.astype(str), pa.large_string())])
        cells = numbers.typed(table.origin, {name: texts}, table.decimal)[name]
    if not pa.types.is_floating(cells.type):
        place = table.place(np.argmin(numbers.numeric(cells).fill_null(True).to_numpy()))
        raise Refused(f'{place} has text for "{name}", but task = "regression" needs a number.')
    return np.asarray(cells.to_numpy())
