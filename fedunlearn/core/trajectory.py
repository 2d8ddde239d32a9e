"""The states that training passes through, and the log of its rounds as a method reads it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from fedunlearn.core.layout import Layout, TensorSpec


@dataclass(frozen=True)
class TrainState:
    """Flat weights, and the state of the optimiser or server rule that moves them."""

    weights: Tensor
    optimizer: Mapping[str, Tensor] = field(default_factory=dict)


Aggregator = Callable[[TrainState, Tensor], TrainState]
"""Takes one step from a state, given a batch's gradient."""


@dataclass(frozen=True)
class ClientStats:
    """The rows that a client trained on in a round, and its loss. A wrapped app may send no loss."""

    rows: int
    loss: float | None


Cohort = Mapping[str, ClientStats]
"""A round's clients, in the order of its updates."""


class Updates(Protocol):
    """One round's updates. Clients are named by their positions in its cohort."""

    def of(self, client: int, spec: TensorSpec) -> Tensor:
        """Read one tensor of one client's update, flat."""

    def whole(self, clients: list[int]) -> Tensor:
        """Read these clients' updates, one to a row."""


class LogView(Protocol):
    """The round log, for reading. It can be pickled, and read a layer at a time."""

    layout: Layout
    device: torch.device

    @property
    def rounds(self) -> int: ...

    @property
    def oldest(self) -> int: ...

    def cohort(self, number: int) -> Cohort: ...

    def updates(self, number: int) -> Updates: ...

    def checkpoint(self, number: int) -> TrainState: ...
