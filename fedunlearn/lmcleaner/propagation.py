"""Rerun an update rule over a log, on inputs shifted by a linear response to the drift so far.

For the steps of one trainer the rule is the optimiser, the input is the gradient, and the response is `(H + λI) v`.
The rounds of a federation share these types: the rule is the server's, and the response is `(J - I) v`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class Point:
    """A place on a trajectory: flat weights, and whatever the update rule remembers."""

    weights: Tensor
    state: Mapping[str, Tensor] = field(default_factory=dict)


Response = Callable[[Tensor], Tensor]
"""The curvature interface: how a step's inputs change when its starting weights move by `v`."""

Rule = Callable[[Point, Tensor], Point]


@dataclass(frozen=True)
class Step:
    """One logged step. `inputs` were computed at `start`, and already leave out what is to be forgotten."""

    start: Tensor
    inputs: Tensor
    response: Response
    rule: Rule


def propagate(point: Point, steps: Iterable[Step]) -> Iterator[tuple[Tensor, Point]]:
    """Yield each step's shifted inputs and the point that they lead to, holding one step at a time.

    Gradient descent on `θ²/2` was logged from 8; this is where it would have gone from 4:

    >>> import torch
    >>> descend = lambda point, gradient: Point(point.weights - gradient / 2)
    >>> log = [Step(theta, theta, lambda v: v, descend) for theta in torch.tensor([8.0, 4.0])]
    >>> [point.weights.item() for _, point in propagate(Point(torch.tensor(4.0)), log)]
    [2.0, 1.0]
    """
    for step in steps:
        inputs = step.inputs + step.response(point.weights - step.start)
        point = step.rule(point, inputs)
        yield inputs, point
