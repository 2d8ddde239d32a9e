"""A table's cells as a model's inputs, under the agreed columns."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from . import categories, numbers, scaling, text
from .columns import no_column
from .errors import Refused
from .schema import Encoding, listing, plain
from .table import Columns, Table

BLOCK = 1 << 14
"""Rows filled at a time, so that the rows being written stay in the processor's cache."""


def encode(table: Table, x: Columns, schema: Encoding) -> NDArray[np.float32] | NDArray[np.int64]:
    found = find(table, x, schema)
    if schema.tokens:
        return text.encode(text.joined(found), schema.tokens, schema.shape[0])
    values = np.empty((len(x), sum(column.width for column in schema.columns)), np.float32)
    for start in range(0, len(x), BLOCK):
        parts = [
            categories.encode(cells[start : start + BLOCK], column.width)
            if column.role == "category"
            else scaling.apply(_numbers(table, column.name, cells, start), column.scaling)[:, None]
            for column, cells in zip(schema.columns, found, strict=True)
        ]
        np.concatenate(parts, 1, out=values[start : start + BLOCK], casting="same_kind")
    return values.reshape(len(x), *schema.shape)


def find(table: Table, x: Columns, schema: Encoding) -> list[pa.ChunkedArray]:
    names, present = [column.name for column in schema.columns], x.cells.column_names
    if not x.named and (len(present) == len(names) or (schema.tokens and len(present) == 1)):
        return list(x.cells.columns)
    for name in names:
        if plain(name) not in x.by_name and x.named:
            raise Refused(no_column(table.origin, name, present, "this run takes"))
        if plain(name) not in x.by_name:
            raise Refused(f"{table.origin} has {len(present)} unnamed columns, but this run takes {listing(names)}.")
    return [x.by_name[plain(name)] for name in names]


def _numbers(table: Table, name: str, cells: pa.ChunkedArray, start: int) -> NDArray[np.float64]:
    if not pa.types.is_floating(cells.type):
        if numbers.date_like(cells):
            raise Refused(
                f'{table.origin}: column "{name}" holds dates that can be read in more than one way, or in none. '
                "Write them as 2024-12-31, or put the column in data.ignore."
            )
        row = pc.index(numbers.numeric(cells), False).as_py()
        if row < 0:
            raise Refused(f'{table.origin}: column "{name}" mixes ways of writing numbers. Use one decimal mark.')
        raise Refused(
            f'{table.place(row)}, column "{name}" is not a number, as the rest of that column is. '
            "Correct the cell or empty it, or put the column in data.categories."
        )
    values: NDArray[np.float64] = cells[start : start + BLOCK].to_numpy()
    if (infinite := np.isinf(values)).any():
        raise Refused(f'{table.place(start + infinite.argmax())}, column "{name}" is infinite. Correct it or empty it.')
    return values
