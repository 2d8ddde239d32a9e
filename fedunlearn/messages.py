"""What the server and its clients say to each other. `wire` puts these into Flower's records."""

from typing import ClassVar

from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

MAX_ROWS = 10**9
DIVERGED = "its loss diverged; try a lower local.lr"
"""A reason for failure that blames the weights, not the client."""


class Body(BaseModel):
    """Fields that are tensors travel as arrays, and the rest as JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True, allow_inf_nan=False)


class Task(Body):
    message_type: ClassVar[str]


class Train(Task):
    message_type = "train"
    round: int
    weights: Tensor


class Trained(Body):
    weights: Tensor
    rows: int = Field(gt=0, le=MAX_ROWS)
    loss: float
    """The mean over the round's batches."""


class Evaluate(Task):
    """Score the model on the rows that the client holds out."""

    message_type = "evaluate"
    weights: Tensor


class Evaluated(Body):
    rows: int = Field(ge=0, le=MAX_ROWS)
    correct: int = Field(ge=0, le=MAX_ROWS)
