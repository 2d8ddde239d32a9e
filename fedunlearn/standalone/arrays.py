"""Arrays of numbers as a model's inputs: floats, pixels or token ids."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import Refused
from .schema import Encoding, Kind, channels_first, channels_last
from .table import Table


def kind_of(origin: str, x: NDArray[Any]) -> Kind:
    if x.dtype.kind not in "fiub":
        raise Refused(f"{origin}: the inputs are {x.dtype}, not numbers.")
    return "pixels" if x.dtype == np.uint8 else "integer" if x.dtype.kind in "iu" else "float"


def encode(table: Table, x: NDArray[Any], schema: Encoding) -> NDArray[Any]:
    x, kind = _laid_out(table, x, schema), kind_of(table.origin, x)
    if schema.kind == "integer" and kind != "float":
        return x.astype(np.int64, order="C")
    top = 1 if kind == "float" else 255
    if schema.kind == "integer" or (schema.kind, kind) == ("float", "pixels"):
        raise Refused(f"{table.origin} holds {x.dtype}, but this run takes {schema.kind} values.")
    if schema.kind == "pixels" and x.dtype != np.uint8 and not 0 <= x.min() <= x.max() <= top:
        raise Refused(
            f"{table.origin} holds {x.dtype} from {x.min()} to {x.max()}, but this run takes pixels: "
            "integers from 0 to 255, or floats from 0 to 1."
        )
    with np.errstate(over="ignore"):
        values = x.astype(np.float32, order="C")
    if kind == "float" and not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values.reshape(len(x), -1)))[0]
        raise Refused(f"{table.place(row)}, column {column} is not a finite number.")
    return np.divide(values, np.float32(top), out=values) if schema.kind == "pixels" else values


def _laid_out(table: Table, x: NDArray[Any], schema: Encoding) -> NDArray[Any]:
    """Put images with their channels elsewhere, and flattened grey ones, in the run's layout."""
    shape, wanted = x.shape[1:], schema.shape
    if shape == wanted:
        return x
    if {len(shape), len(wanted)} <= {2, 3} and channels_first(shape) == channels_first(wanted):
        first = np.moveaxis(x, 3, 1) if channels_last(shape) else x.reshape(len(x), *channels_first(shape))
        return np.moveaxis(first, 1, 3) if channels_last(wanted) else first.reshape(len(x), *wanted)
    if len(shape) == 1 and shape[0] == np.prod(wanted) and sum(side > 1 for side in wanted) <= 2:
        return x.reshape(len(x), *wanted)
    raise Refused(f"{table.origin} has rows of shape {shape}, but this run takes {wanted}.")
