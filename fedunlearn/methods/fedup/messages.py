"""Asking a client for its centroids."""

from pydantic import Field
from torch import Tensor

from fedunlearn.core.messages import Body, ClientTask


class Released(Body):
    sums: Tensor
    counts: Tensor
    moment: Tensor
    lengths: Tensor
    multiplier: float = Field(gt=0, le=1e6)
    spent: float = Field(gt=0)
    """The client's total ε, this release included."""
    seeded: bool
    """Whether the noise came from the run's seed, as in a simulation, and so hides nothing from the server."""


class Centroids(ClientTask[Released]):
    message_type, reply = "query.centroids", Released
    weights: Tensor
    aside: tuple[str, ...] = ()
    """Suppressed rows. They make a second set of groups in the same release, at no more cost in privacy."""
