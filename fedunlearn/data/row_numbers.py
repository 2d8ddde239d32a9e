"""Keeping a person's id from being taken for a row's number, which would erase someone else."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedunlearn.core import seeding
from fedunlearn.core.omitted import RowNames
from fedunlearn.core.schema import plain
from fedunlearn.settings.data import Data
from fedunlearn.standalone import roles
from fedunlearn.standalone.table import Columns, Table


def mistaken_for_ids(table: Table, numbers: NDArray[np.str_], data: Data, ids: RowNames) -> str | None:
    """Say why a request may not mean row numbers: a column of ids gives these rows other numbers than `numbers`."""
    if not table.numbered or data.row_numbers or not isinstance(table.x, Columns):
        return None
    inputs = {plain(name) for name in (*data.features, *data.categories, table.label, data.owner_column) if name}
    named = ids.positions(seeding.keys_for(numbers.tolist()), "record") >= 0
    for name, cells in zip(table.x.cells.column_names, table.x.cells.columns, strict=True):
        if plain(name) in inputs or (values := _whole_numbers(cells)) is None or not roles.names_rows(name, values):
            continue
        differ = (values.to_numpy()[named] != numbers[named].astype(float)).any()
        if len(values.unique()) > 1 and (differ or named.sum() < len(set(ids.rows))):
            return (
                f'this run names rows by their numbers from 0, and not by the ids in column "{name}", which are other '
                "numbers. If the request holds row numbers, say so with `fedunlearn train --out RUN --set "
                "data.row-numbers=true`. A new run can name rows by that column, with data.id-column."
            )
    return None


def _whole_numbers(cells: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Give a column as numbers, if it is. One that is kept out of the inputs has been left as text."""
    if pa.types.is_floating(cells.type):
        return cells
    digits = pc.if_else(pc.match_substring_regex(cells, r"^[0-9]+(\.0*)?$"), cells, None)
    return digits.cast(pa.float64()) if digits.null_count < len(digits) else None
