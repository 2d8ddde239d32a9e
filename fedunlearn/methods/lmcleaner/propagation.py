"""Rerun an update rule over a log, on inputs shifted by a linear response to the drift so far.

For the steps of one trainer the rule is the optimiser, the input is the gradient, and the response is `(H + λI) v`.
The rounds of a federation share these types: the rule is the server's, and the response is `(J - I) v`.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor

from fedunlearn.core.trajectory import Aggregator, TrainState

Response = Callable[[Tensor], Tensor]
"""The curvature interface: how a step's inputs change when its starting weights move by `v`."""


@dataclass(frozen=True)
class Step:
    """One logged step. `inputs` were computed at `start`, and already leave out what is to be forgotten."""

    start: Tensor
    inputs: Tensor
    response: Response
    rule: Aggregator


def propagate(state: TrainState, steps: Iterable[Step]) -> Iterator[tuple[Tensor, TrainState]]:
    """Yield each step's shifted inputs and the state that they lead to, with one step in memory at a time.

    Gradient descent on `θ²/2` was logged from 8; this is where it would have gone from 4:

    >>> import torch
    >>> descend = lambda state, gradient: TrainState(state.weights - gradient / 2)
    >>> log = [Step(theta, theta, lambda v: v, descend) for theta in torch.tensor([8.0, 4.0])]
    >>> [state.weights.item() for _, state in propagate(TrainState(torch.tensor(4.0)), log)]
    [2.0, 1.0]
    """
    for step in steps:
        inputs = step.inputs + step.response(state.weights - step.start)
        state = step.rule(state, inputs)
        yield inputs, state
