"""Asking a client for the figure behind an erasure's estimate."""

from pydantic import Field
from torch import Tensor

from fedunlearn.core.limits import MAX_ROWS
from fedunlearn.core.messages import Body, ClientTask


class Divergence(Body):
    rows: int = Field(gt=0, le=MAX_ROWS)
    kl: float = Field(ge=0)


class MeasureDivergence(ClientTask[Divergence]):
    """Say how far two models' outputs lie apart, on some of the rows that the client trains on."""

    message_type, reply = "evaluate.divergence", Divergence
    weights: Tensor
    other: Tensor

    @property
    def repeats(self) -> int:
        return 1
