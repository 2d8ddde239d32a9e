"""Server rules: how a round's updates move the global model. Training and the sweep run the same one.

They give the results of Flower's strategies of the same names, but as pure functions whose state can be logged,
and no optimiser touches statistics such as BatchNorm's variances.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from fedunlearn.core import update_sum
from fedunlearn.core.layout import Layout
from fedunlearn.core.optimizer_settings import Server
from fedunlearn.core.state_dicts import fix_statistics
from fedunlearn.core.trajectory import TrainState
from fedunlearn.core.update_sum import UpdateSum

State = Mapping[str, Tensor]


def step(name: str, server: Server, layout: Layout, state: TrainState, change: Tensor) -> TrainState:
    """Move the model by a round's combined update, under the rule of this name."""
    size, memory = layout.weights_size, state.optimizer
    if name in OPTIMISERS:
        moved, memory = OPTIMISERS[name](change[:size], memory, server)
        change = torch.cat([moved, change[size:]])
    return TrainState(fix_statistics(state.weights + change, layout), memory)


def combined(name: str, server: Server, updates: Tensor, rows: Sequence[int]) -> Tensor:
    """Combine a round's updates into one. Shifting them all alike shifts the result by as much."""
    trim = trimmed_share(name, server)
    return weighted_mean(updates, rows) if trim is None else trimmed_mean(updates, trim)


def trimmed_share(name: str, server: Server) -> float | None:
    """Give the share of clients that a rule cuts from either end. One that cuts none needs only the updates' sum."""
    return {"fedmedian": 0.5, "fedtrimmedavg": server.trim}.get(name)


def has_momentum(name: str, server: Server) -> bool:
    return name in OPTIMISERS and server.momentum > 0


def weighted_mean(updates: Tensor, rows: Sequence[int]) -> Tensor:
    """Average the updates, weighting each by its client's rows.

    >>> weighted_mean(torch.tensor([[4.0], [8.0]]), rows=[3, 1])
    tensor([5.])
    """
    (total := UpdateSum(updates.shape[1], updates.device)).add(updates, rows)
    return update_sum.mean(total.values, total.rows)


def trimmed_mean(updates: Tensor, trim: float) -> Tensor:
    """Average each coordinate without that share of clients at either end. Half gives the median.

    >>> trimmed_mean(torch.tensor([[1.0], [2.0], [4.0], [99.0]]), trim=0.5)
    tensor([3.])
    """
    cut = min(int(trim * len(updates)), (len(updates) - 1) // 2)
    return updates.sort(0).values[cut : len(updates) - cut].mean(0)


def momentum(change: Tensor, state: State, server: Server) -> tuple[Tensor, State]:
    velocity = server.momentum * state.get("velocity", 0.0) + change
    return (server.lr or 1.0) * velocity, {"velocity": velocity}


def adam(change: Tensor, state: State, server: Server) -> tuple[Tensor, State]:
    mean = server.momentum * state.get("mean", 0.0) + (1 - server.momentum) * change
    square = server.beta2 * state.get("square", 0.0) + (1 - server.beta2) * change**2
    steps = state.get("steps", torch.zeros(())) + 1
    power = float(steps) + 1  # as Flower counts
    rate = (server.lr or 0.01) * math.sqrt(1 - server.beta2**power) / (1 - server.momentum**power)
    return rate * mean / (square.sqrt() + server.tau), {"mean": mean, "square": square, "steps": steps}


OPTIMISERS: dict[str, Callable[[Tensor, State, Server], tuple[Tensor, State]]] = {"fedavgm": momentum, "fedadam": adam}
