"""Rows of any kind as a model's inputs."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from . import arrays, images, processing, tabular
from .errors import Refused
from .schema import Encoding
from .table import Columns, ImageFiles, Inputs, Table


def encode(table: Table, x: Inputs, schema: Encoding) -> NDArray[Any]:
    """Encode `x`, which holds the inputs of `table`."""
    if schema.processor:
        return processing.encode(table, x, schema)
    if isinstance(x, ImageFiles):
        x = images.decode(table, x, schema)
    if not isinstance(x, Columns) and schema.columns and not schema.tokens:
        if x.shape[1:] != (len(schema.columns),):
            raise Refused(
                f"{table.origin} has rows of shape {x.shape[1:]}, not this run's {len(schema.columns)} columns."
            )
        arrays.kind_of(table.origin, x)
        x = Columns(pa.table({str(n + 1): column for n, column in enumerate(x.T.astype(np.float64))}), named=False)
    if not isinstance(x, Columns):
        return arrays.encode(table, x, schema)
    if not schema.columns:
        raise Refused(
            f"{table.origin} is a table, but this run takes arrays or images of shape {schema.shape}. "
            "A run on tables learns their columns from the clients, or from data.reference."
        )
    return tabular.encode(table, x, schema)
