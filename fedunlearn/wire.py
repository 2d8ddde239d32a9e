"""Typed messages as Flower records. Both Flower sides use it; it is the core's only import of Flower."""

import io
import json
from functools import lru_cache
from typing import Any, TypeVar, cast

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from flwr.common.constant import SType
from pydantic import ValidationError
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from fedunlearn.compute import finite
from fedunlearn.messages import Body

B = TypeVar("B", bound=Body)


def encode(body: Body) -> RecordDict:
    tensors = {name: value for name, value in body if isinstance(value, Tensor)}
    arrays = ArrayRecord({name: _array(tensor) for name, tensor in tensors.items()})
    return RecordDict({"arrays": arrays, "fields": text_record(body.model_dump_json(exclude=set(tensors)))})


def decode(content: RecordDict, kind: type[B]) -> B:
    """Raises ValueError, saying what is wrong, on anything but a well-formed `kind` with finite tensors."""
    try:
        arrays = cast(ArrayRecord, content["arrays"])
        tensors = {name: _tensor(array, kind.read_once) for name, array in arrays.items()}
        body = kind.model_validate(json.loads(text(content, "fields")) | tensors)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    except Exception as error:  # a site can send any bytes, and NumPy's reader fails in many ways
        raise ValueError(f"malformed message ({type(error).__name__}: {error})") from None
    for name, tensor in tensors.items():
        if tensor.is_complex() or not finite(tensor):
            raise ValueError(f"{name}: not finite")
    return body


def text_record(value: str) -> ConfigRecord:
    return ConfigRecord({"json": value})


def text(content: RecordDict, name: str) -> str:
    return str(content[name]["json"])


# These two are `Array(tensor)` and `Array.numpy()`, which for small models take a fifth of a round, in copies and in
# NumPy's header.


def _array(tensor: Tensor) -> Array:
    values = tensor.detach().cpu().contiguous().numpy()
    data = b"".join((_header(values.dtype, values.shape), values.reshape(-1).view(np.uint8).data))
    return Array(values.dtype.name, values.shape, SType.NUMPY, data)


def _tensor(array: Array, borrow: bool) -> Tensor:
    header = _header(np.dtype(array.dtype), tuple(array.shape))
    if not array.data.startswith(header):
        raise ValueError("an array is not what it is said to be")
    values = np.frombuffer(array.data, array.dtype, offset=len(header)).reshape(array.shape)
    return from_dlpack(values) if borrow else torch.from_numpy(values.copy())


@lru_cache(maxsize=64)
def _header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return header.getvalue()
