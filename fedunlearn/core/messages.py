"""The tasks that the server gives its clients, and their replies. Methods add their own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, field_validator
from torch import Tensor

from fedunlearn.core.failures import Failure
from fedunlearn.core.limits import MAX_IDS, MAX_MACHINE_LENGTH, MAX_ROWS
from fedunlearn.core.omitted import Omitted, RowNames
from fedunlearn.core.schema import Schema


class Body(BaseModel):
    """The contents of a message. Its tensors lie on the CPU, and its receiver must not change them."""

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True, allow_inf_nan=False)

    @field_validator("*")
    @classmethod
    def _on_the_cpu(cls, value: object) -> object:
        return value.detach().cpu() if isinstance(value, Tensor) else value

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self if isinstance(value, Tensor)}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle tensors as arrays, which is several times faster than torch's own way."""
        return _unpickle, (type(self), dict(self) | {name: t.numpy() for name, t in self.tensors().items()})


def _unpickle(kind: type[Body], fields: dict[str, Any]) -> Body:
    tensors = {n: torch.from_numpy(np.require(a, None, "W")) for n, a in fields.items() if isinstance(a, np.ndarray)}
    return kind.model_construct(None, **fields | tensors)


class ClientTask[R: Body](Body):
    """Work for a client, whose reply is an `R`."""

    message_type: ClassVar[str]
    reply: ClassVar[type[Body]]

    @property
    def repeats(self) -> int | None:
        """The latest logged round that it runs again, if it runs any."""
        return None


@dataclass(frozen=True)
class Assignment:
    """A task for one client, with what that client must leave out."""

    client: str
    task: ClientTask[Any]
    omitted: Omitted


Results = Mapping[str, Body | Failure]
"""What came back from each client. One that is missing gave no reply."""


class Work(Body):
    """A reply that says under what conditions it was computed."""

    machine: str = Field("", max_length=MAX_MACHINE_LENGTH, pattern=r"^[A-Za-z0-9_ .,+()-]*$")
    """The processor and the version of torch, where the client can tell."""
    changed: int = Field(0, ge=0, le=MAX_ROWS)
    """How many of the rows that this work first had have since been edited or lost."""


class Trained(Work):
    weights: Tensor
    rows: int = Field(gt=0, le=MAX_ROWS)
    loss: float | None
    """The mean over the round's batches. A wrapped app may send none."""


class Train(ClientTask[Trained]):
    """Train for one round from these weights."""

    message_type, reply = "train", Trained
    round: int
    again: bool = False
    """Whether the round has been run before. Rows added since then take no part."""
    epochs: float | None = None
    """The epochs to train, in place of `local.epochs`."""
    weights: Tensor

    @property
    def repeats(self) -> int | None:
        return self.round if self.again else None


class Evaluated(Body):
    rows: int = Field(ge=0, le=MAX_ROWS)
    sums: Tensor
    """The task's, end to end."""


class Evaluate(ClientTask[Evaluated]):
    """Score the model on the rows that the client holds out."""

    message_type, reply = "evaluate", Evaluated
    weights: Tensor


class Located(Body):
    """What a client has, or once had, of the rows that were named."""

    rows: int = Field(ge=0, le=MAX_ROWS)
    trained_rows: int = Field(ge=0, le=MAX_ROWS)
    """Those of them that some round may have trained on."""
    since: int = Field(0, ge=0, le=MAX_ROWS)
    """No earlier round had any of those."""
    until: int | None = Field(None, ge=0, le=MAX_ROWS)
    """The first round that went without them all, if they have left the client's file."""
    arrivals: dict[int, NonNegativeInt] | None = Field(None, max_length=MAX_IDS)
    """How many of all its training rows came in each round, by the record that `since` rests on."""
    found: tuple[int, ...] = Field((), max_length=MAX_IDS)
    """The positions of the subjects that it has rows about."""


class Locate(ClientTask[Located]):
    """Look for these rows. Record ids must all name rows of the client's beyond doubt, and subjects need not."""

    message_type, reply = "query.rows", Located

    names: RowNames

    @property
    def repeats(self) -> int:
        return 1


class Described(Body):
    data: Schema


class Redescribe(ClientTask[Described]):
    """Describe the rows that the client began with, without those that it now leaves out."""

    message_type, reply = "query.schema", Described

    @property
    def repeats(self) -> int:
        return 1


class Identity(Body):
    client: str = Field(min_length=1, max_length=256)
    aggregates_securely: bool = False
    adds_noise: bool = False


class Identify(ClientTask[Identity]):
    """Say which client a Flower node is."""

    message_type, reply = "query.identify", Identity


class Weights(Body):
    weights: Tensor


class RunFunction(ClientTask[Weights]):
    """Run a rival method's own code. Only simulated clients take this task."""

    message_type, reply = "train.function", Weights
    function: str
    weights: Tensor
    given: Tensor
    options: dict[str, float]
