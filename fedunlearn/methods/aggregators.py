"""Server rules: how a round's updates move the global model. Training and the sweep run the same one.

They give the results of Flower's strategies of the same names, but as pure functions whose state can be logged,
and no optimiser touches statistics such as BatchNorm's variances.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from fedunlearn.core.layout import Layout
from fedunlearn.core.optimizer_settings import Server
from fedunlearn.core.state_dicts import fix_statistics
from fedunlearn.core.trajectory import Aggregator, Cohort, TrainState

State = Mapping[str, Tensor]


def aggregator(name: str, server: Server, layout: Layout, cohort: Cohort) -> Aggregator:
    """Make a round's step under the rule of this name. A round with nobody in it changes nothing."""
    rows, size = [stats.rows for stats in cohort.values()], layout.weights_size

    def step(state: TrainState, updates: Tensor) -> TrainState:
        if not rows:
            return state
        trim, memory = {"fedmedian": 0.5, "fedtrimmedavg": server.trim}.get(name), state.optimizer
        change = weighted_mean(updates, rows) if trim is None else trimmed_mean(updates, trim)
        if name in OPTIMISERS:
            change[:size], memory = OPTIMISERS[name](change[:size].clone(), memory, server)
        return TrainState(fix_statistics(state.weights + change, layout), memory)

    return step


def has_momentum(name: str, server: Server) -> bool:
    return name in OPTIMISERS and server.momentum > 0


def weighted_mean(updates: Tensor, rows: Sequence[int]) -> Tensor:
    """Average the updates, weighting each by its client's rows.

    >>> weighted_mean(torch.tensor([[4.0], [8.0]]), rows=[3, 1])
    tensor([5.])
    """
    mean, total = torch.zeros_like(updates[0]), sum(rows)
    for update, count in zip(updates, rows, strict=True):
        mean.add_(update, alpha=count / total)
    return mean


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
