"""Typed messages as Flower records. Both Flower sides use it; it is the core's only import of Flower."""

import json
from typing import TypeVar

import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import ValidationError
from torch import Tensor

from fedunlearn.compute import finite
from fedunlearn.messages import Body

B = TypeVar("B", bound=Body)


def encode(body: Body) -> RecordDict:
    tensors = {name: value for name, value in body if isinstance(value, Tensor)}
    arrays = ArrayRecord({name: Array(tensor) for name, tensor in tensors.items()})
    return RecordDict({"arrays": arrays, "fields": text_record(body.model_dump_json(exclude=set(tensors)))})


def decode(content: RecordDict, kind: type[B]) -> B:
    """Raises ValueError, saying what is wrong, on anything but a well-formed `kind` with finite tensors."""
    try:
        tensors = {name: torch.from_numpy(a.numpy()) for name, a in content.array_records["arrays"].items()}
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
    return str(content.config_records[name]["json"])
