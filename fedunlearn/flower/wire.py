"""Client tasks and their results as Flower's records and messages."""

import io
import json
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, RecordDict
from pydantic import ValidationError
from torch import Tensor

from fedunlearn.core.failures import Cause, Failure
from fedunlearn.core.messages import Assignment, Body
from fedunlearn.errors import first_problem
from fedunlearn.settings.run_config import RunConfig

NOT_SENT: dict[str, Any] = {"settings": {"hooks"}}
"""Where the server reports to is no site's business, and a URL may hold a secret."""


def instructions(config: RunConfig, assignments: Sequence[Assignment]) -> list[RecordDict]:
    """Make each assignment's records. Those with the same task share one copy of it."""
    shared = text_record(config.model_dump_json(exclude=NOT_SENT))
    tasks = {key: encode(task) for key, task in {id(a.task): a.task for a in assignments}.items()}
    return [
        RecordDict({**tasks[id(a.task)], "config": shared, "omitted": text_record(a.omitted.model_dump_json())})
        for a in assignments
    ]


def reply(result: Body | Failure, to: Message) -> Message:
    content = Error(int(result.cause), str(result)) if isinstance(result, Failure) else encode(result)
    return Message(content, reply_to=to)


def result[R: Body](message: Message | None, kind: type[R]) -> R | Failure:
    """Read a reply, whatever its sender put in it."""
    if message is None or message.has_error():
        return failure(message)
    try:
        return decode(message.content, kind)
    except Failure as malformed:
        return malformed


def failure(message: Message | None) -> Failure:
    """Read a reply that is an error, or that never came."""
    if message is None:
        return Failure("no reply")
    cause = next((cause for cause in Cause if cause == message.error.code), Cause.OTHER)
    return Failure(message.error.reason or f"error {message.error.code}", cause)


def encode(body: Body) -> RecordDict:
    """Put a body's tensors into arrays, and its other fields into JSON."""
    tensors = body.tensors()
    arrays = ArrayRecord({name: Array(tensor.contiguous().numpy()) for name, tensor in tensors.items()})
    fields = body.model_dump_json(exclude=dict.fromkeys(tensors, True) | NOT_SENT)
    return RecordDict({"arrays": arrays, "fields": text_record(fields)})


def decode[R: Body](content: RecordDict, kind: type[R]) -> R:
    """Read a body, or raise a `Failure` that says what is wrong with it."""
    try:
        tensors = {name: _tensor(array) for name, array in cast(ArrayRecord, content["arrays"]).items()}
        return kind.model_validate(json.loads(text(content, "fields")) | tensors)
    except ValidationError as error:
        raise Failure(first_problem(error.errors())) from None
    except Exception as error:  # a site can send any bytes, and NumPy's reader fails in many ways
        raise Failure(f"malformed message ({type(error).__name__}: {error})") from None


def text_record(value: str) -> ConfigRecord:
    return ConfigRecord({"json": value})


def text(content: RecordDict, name: str) -> str:
    return str(content[name]["json"])


def _tensor(array: Array) -> Tensor:
    """Read the bytes as the type and the shape that the array declares. NumPy would trust their own header."""
    dtype, shape, header = np.dtype(array.dtype), tuple(array.shape), io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    if not array.data.startswith(header.getvalue()):
        raise ValueError("an array is not what it is said to be")
    return torch.from_numpy(np.frombuffer(array.data, dtype, offset=header.tell()).reshape(shape).copy())
