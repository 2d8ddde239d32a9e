"""Agreeing on a schema, and turning tables into rows under it."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedunlearn.data.rows import Rows
from fedunlearn.data.schema import Kind, Label, Schema
from fedunlearn.data.table import Table
from fedunlearn.errors import Refused


def describe(table: Table) -> Schema:
    """The schema of one table alone."""
    return Schema(classes=np.unique(_labels(table)).tolist(), shape=table.x.shape[1:], kind=_kind(table))


def agree(described: Iterable[tuple[str, Schema]]) -> Schema:
    """One schema for several parties, each named for error messages."""
    parts = [(origin, schema) for origin, schema in described if schema.classes]
    if not parts:
        raise Refused("the data has no rows.")
    first, shape = parts[0][0], parts[0][1].shape
    for origin, schema in parts:
        if schema.shape != shape:
            raise Refused(f"rows have shape {shape} in {first}, but {schema.shape} in {origin}.")
    labels: set[Label] = {label for _, schema in parts for label in schema.classes}
    if any(isinstance(label, str) for label in labels):
        labels = {str(label) for label in labels}
    if len(labels) < 2:
        raise Refused(f'every row has the label "{labels.pop()}"; a classifier needs two classes or more.')
    kinds = {schema.kind for _, schema in parts}
    kind: Kind = "pixels" if "pixels" in kinds else "float" if "float" in kinds else "integer"
    return Schema(classes=sorted(labels), shape=shape, kind=kind)


def encode(table: Table, schema: Schema) -> Rows:
    present, positions = np.unique(_labels(table), return_inverse=True)
    index = {str(label): position for position, label in enumerate(schema.classes)}
    for label in present:
        if str(label) not in index:
            raise Refused(f'{table.origin} has the label "{label}", which is not in this run\'s class list.')
    y = torch.tensor([index[str(label)] for label in present], dtype=torch.int64)[positions]
    return Rows(features(table, schema), y, table.ids)


def features(table: Table, schema: Schema) -> Tensor:
    """A table's inputs, whether or not it has labels."""
    x, kind = table.x if len(table) else np.zeros((0, *schema.shape), np.int64), _kind(table)
    if x.shape[1:] != schema.shape:
        raise Refused(f"{table.origin} has rows of shape {x.shape[1:]}, but this run takes {schema.shape}.")
    if not len(x) or (schema.kind == "integer" and kind != "float"):
        return torch.from_numpy(x.astype(np.int64 if schema.kind == "integer" else np.float32))
    top = 1 if kind == "float" else 255
    if schema.kind == "integer" or (schema.kind, kind) == ("float", "pixels"):
        raise Refused(f"{table.origin} holds {x.dtype}, but this run takes {schema.kind} values.")
    if schema.kind == "pixels" and not 0 <= x.min() <= x.max() <= top:
        raise Refused(
            f"{table.origin} holds {x.dtype} from {x.min()} to {x.max()}, but this run takes pixels: "
            "integers from 0 to 255, or floats from 0 to 1."
        )
    with np.errstate(over="ignore"):
        values = x.astype(np.float32, order="C")
    if kind == "float" and not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values.reshape(len(x), -1)))[0]
        raise Refused(f"{table.origin}: row {table.ids[row]}, column {column} is not a finite number.")
    return torch.from_numpy(values / np.float32(top) if schema.kind == "pixels" else values)


def example(schema: Schema, rows: int = 2) -> Tensor:
    """Made-up inputs of the right shape and type."""
    values = torch.rand(rows, *schema.shape, generator=torch.Generator().manual_seed(0))
    return values.round().long() if schema.kind == "integer" else values


def _kind(table: Table) -> Kind:
    dtype = table.x.dtype
    if dtype.kind not in "fiub":
        raise Refused(f"{table.origin}: the inputs are {dtype}, not numbers.")
    return "pixels" if dtype == np.uint8 else "integer" if dtype.kind in "iu" else "float"


def _labels(table: Table) -> NDArray[Any]:
    """Whole numbers or text, however they were stored."""
    if table.y is None:
        raise Refused(f"{table.origin} has no labels.")
    if table.y.dtype.kind in "US":
        return table.y.astype(str)
    whole = np.isfinite(table.y) & (table.y == np.round(table.y.astype(np.float64)))
    if not whole.all():
        row = whole.argmin()
        raise Refused(
            f"{table.origin}: row {table.ids[row]} has the label {table.y[row]}; labels are whole numbers or text."
        )
    return table.y.astype(np.int64)
