"""Local optimisers, on torch's functional forms: its classes take most of a second to import, in each process."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fedunlearn.settings.definition import Local

Update = Callable[[Sequence[Tensor | None]], None]
"""Moves the parameters, given a gradient for each that the batch reached."""


def optimizer(parameters: list[Tensor], local: Local) -> Update:
    """With fresh state: clients carry nothing from one round to the next."""
    return (_sgd if local.optimizer == "sgd" else _adam)(parameters, local)


def _sgd(parameters: list[Tensor], local: Local) -> Update:
    velocities = [torch.zeros_like(p) if local.momentum else p for p in parameters]

    @torch.no_grad()
    def update(gradients: Sequence[Tensor | None]) -> None:
        moved, grads, momenta = _reached(gradients, parameters, gradients, velocities)
        sgd(moved, grads, [*momenta], foreach=False, lr=local.lr, momentum=local.momentum,
            weight_decay=local.weight_decay, dampening=0.0, nesterov=False, maximize=False)  # fmt: skip

    return update


def _adam(parameters: list[Tensor], local: Local) -> Update:
    means, squares = ([torch.zeros_like(p) for p in parameters] for _ in range(2))
    steps = [torch.zeros((), device=p.device) for p in parameters]

    @torch.no_grad()
    def update(gradients: Sequence[Tensor | None]) -> None:
        moved, grads, first, second, counts = _reached(gradients, parameters, gradients, means, squares, steps)
        adam(moved, grads, first, second, [], counts, fused=True, decoupled_weight_decay=local.optimizer == "adamw",
             lr=local.lr, weight_decay=local.weight_decay, beta1=0.9, beta2=0.999, eps=1e-8, amsgrad=False,
             maximize=False)  # fmt: skip

    return update


def _reached(gradients: Sequence[Tensor | None], *columns: Sequence[Tensor | None]) -> list[list[Tensor]]:
    return [
        [t for t, g in zip(column, gradients, strict=True) if g is not None and t is not None] for column in columns
    ]
