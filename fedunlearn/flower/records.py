"""Flower's records as tensors, and as JSON for the log."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord
from numpy.typing import NDArray
from torch import Tensor

from fedunlearn.errors import Refused


def tensor_of(array: Array) -> Tensor | None:
    """Read an array, unless it holds something other than real numbers."""
    try:
        tensor = torch.from_numpy(array.numpy())
    except Exception:  # a site can send any bytes, and NumPy's reader fails in many ways
        return None
    return None if tensor.is_complex() else tensor


def float32_view(array: Array) -> NDArray[np.float32] | None:
    """Read a plain float32 array without copying it. Any other gives None."""
    try:
        np.lib.format.read_magic(header := io.BytesIO(array.data))
        shape, by_column, dtype = np.lib.format.read_array_header_1_0(header)
        plain = array.stype == "numpy.ndarray" and dtype == np.float32 and not by_column
        return np.frombuffer(array.data, np.float32, offset=header.tell()).reshape(shape) if plain else None
    except Exception:  # as above
        return None


def tensors_of(arrays: ArrayRecord) -> dict[str, Tensor]:
    tensors = {}
    for name, array in arrays.items():
        if (tensor := tensor_of(array)) is None:
            raise Refused(f"the model's array \"{name}\" does not hold real numbers in NumPy's format.")
        tensors[name] = tensor
    return tensors


def arrays_of(tensors: Mapping[str, Tensor]) -> ArrayRecord:
    return ArrayRecord({name: Array(tensor.numpy()) for name, tensor in tensors.items()})


def to_json(value: object) -> Any:
    """Write a record, or any value in one, as JSON. Records hold no dicts, so a dict tags what JSON lacks."""
    if isinstance(value, ArrayRecord | MetricRecord | ConfigRecord):
        kind = next(name for name, kind in RECORDS.items() if isinstance(value, kind))
        return {kind: {name: to_json(item) for name, item in value.items()}}
    if isinstance(value, Array):
        return {"array": [value.dtype, list(value.shape), value.stype, to_json(value.data)]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    return [to_json(item) for item in value] if isinstance(value, list) else value


def from_json(value: Any) -> Any:
    if not isinstance(value, dict):
        return [from_json(item) for item in value] if isinstance(value, list) else value
    ((kind, contents),) = value.items()
    if kind in RECORDS:
        return RECORDS[kind]({name: from_json(item) for name, item in contents.items()})
    if kind == "bytes":
        return base64.b64decode(contents)
    dtype, shape, stype, data = contents
    return Array(dtype, tuple(shape), stype, from_json(data))


RECORDS: dict[str, type[Any]] = {"arrays": ArrayRecord, "metrics": MetricRecord, "config": ConfigRecord}
