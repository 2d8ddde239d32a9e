"""What the server and its clients say to each other. `wire` puts these into Flower's records."""

from typing import ClassVar

from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from fedunlearn.compute import MACHINE_LENGTH
from fedunlearn.data.schema import Schema
from fedunlearn.limits import MOST_ROWS

UNKNOWN_ROWS = "the request is void"
NO_ROWS = "it has no rows to train on"
DIVERGED = "its loss diverged; try a lower local.lr"
"""A reason for failure that blames the weights, not the client."""
BAD_DATA = 100
"""The code of a Flower error that stands for `BadData`."""


class Body(BaseModel):
    """Fields that are tensors travel as arrays, and the rest as JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True, allow_inf_nan=False)
    read_once: ClassVar[bool] = False
    """Whether its tensors may lie in the message's own bytes, as nothing keeps or changes them."""


class Task(Body):
    message_type: ClassVar[str]

    @property
    def repeats(self) -> int | None:
        """The latest logged round that it runs again, if it runs any."""
        return None


class Work(Body):
    """A reply that says under what conditions it was computed."""

    machine: str = Field("", max_length=MACHINE_LENGTH, pattern=r"^[A-Za-z0-9_ .,+()-]*$")
    """Empty where the client cannot tell."""
    changed: int = Field(0, ge=0, le=MOST_ROWS)
    """How many of the rows that this work first had have since been edited or lost."""


class Train(Task):
    message_type = "train"
    round: int
    again: bool = False
    """Whether the round has been run before. Rows added since then take no part."""
    epochs: float | None = None
    """In place of `local.epochs`."""
    weights: Tensor

    @property
    def repeats(self) -> int | None:
        return self.round if self.again else None


class Trained(Work):
    read_once = True
    weights: Tensor
    rows: int = Field(gt=0, le=MOST_ROWS)
    loss: float | None
    """The mean over the round's batches. A wrapped app may send none."""


class Evaluate(Task):
    """Score the model on the rows that the client holds out."""

    message_type = "evaluate"
    weights: Tensor


class Evaluated(Body):
    rows: int = Field(ge=0, le=MOST_ROWS)
    correct: int = Field(ge=0, le=MOST_ROWS)


class CheckRows(Task):
    message_type = "query.rows"
    ids: tuple[str, ...]


class Redescribe(Task):
    """Describe the rows that the client began with, without those that it now leaves out."""

    message_type = "query.schema"

    @property
    def repeats(self) -> int:
        return 1


class Described(Body):
    """Without the name of the file, which is the site's own business."""

    data: Schema


class Diverge(Task):
    """Say how far two models' outputs lie apart, on some of the rows that the client trains on."""

    message_type = "evaluate.divergence"
    weights: Tensor
    other: Tensor

    @property
    def repeats(self) -> int:
        return 1


class Diverged(Body):
    rows: int = Field(gt=0, le=MOST_ROWS)
    kl: float = Field(ge=0)


class Identify(Task):
    message_type = "query.identify"


class Identity(Body):
    client: str = Field(min_length=1, max_length=256)


class Experiment(Task):
    """Run a rival method's own code. Only simulated clients take this task."""

    message_type = "train.experiment"
    function: str
    weights: Tensor
    given: Tensor
    options: dict[str, float]


class Outcome(Body):
    weights: Tensor
