"""Local optimisers, on torch's functional forms: its classes take most of a second to import, in each process."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fedunlearn.core.optimizer_settings import Local

Update = Callable[[Sequence[Tensor | None]], None]
"""Moves the parameters, given a gradient for each that the batch reached."""


def optimizer(parameters: list[Tensor], local: Local) -> Update:
    """Make a local optimiser with fresh state: clients carry nothing from one round to the next."""
    if local.optimizer == "sgd":
        return _sgd(parameters, local)
    state = Adam(parameters, local.weight_decay, decoupled=local.optimizer == "adamw")
    return lambda gradients: state.step(gradients, local.lr)


def _sgd(parameters: list[Tensor], local: Local) -> Update:
    velocities = [torch.zeros_like(p) if local.momentum else p for p in parameters]

    @torch.no_grad()
    def update(gradients: Sequence[Tensor | None]) -> None:
        moved, grads, momenta = _reached(gradients, parameters, gradients, velocities)
        # Torch cannot add weight decay to a sparse gradient, and adds one to a view in the wrong place.
        grads = [
            g.to_dense() if g.is_sparse and (local.weight_decay or p.storage_offset()) else g
            for p, g in zip(moved, grads, strict=True)
        ]
        sgd(moved, grads, [*momenta], foreach=False, lr=local.lr, momentum=local.momentum,
            weight_decay=local.weight_decay, dampening=0.0, nesterov=False, maximize=False)  # fmt: skip

    return update


class Adam:
    """`torch.optim.Adam`, or `AdamW` if `decoupled`, for parameters and gradients of any layout.

    The fused kernel walks the memory of a parameter, its gradient and its moments in step, and reads no strides.
    So each gradient is laid out like its moments, and a parameter with gaps in its memory takes the plain kernel.
    """

    def __init__(self, parameters: list[Tensor], weight_decay: float = 0.0, *, decoupled: bool = False) -> None:
        self._parameters, self._weight_decay, self._decoupled = parameters, weight_decay, decoupled
        self.means, self.squares = ([torch.zeros_like(p) for p in parameters] for _ in range(2))
        self._fused = all(
            p.is_floating_point() and p.stride() == mean.stride()
            for p, mean in zip(parameters, self.means, strict=True)
        )
        self.steps = [p.new_zeros((), dtype=torch.float32, device=None if self._fused else "cpu") for p in parameters]

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor | None], lr: float) -> None:
        moved, grads, means, squares, steps = _reached(
            gradients, self._parameters, gradients, self.means, self.squares, self.steps
        )
        adam(moved, list(map(_laid_out_like, means, grads, strict=True)), means, squares, [], steps,
             fused=self._fused, foreach=False, decoupled_weight_decay=self._decoupled, lr=lr,
             weight_decay=self._weight_decay, beta1=0.9, beta2=0.999, eps=1e-8, amsgrad=False,
             maximize=False)  # fmt: skip


def _laid_out_like(like: Tensor, gradient: Tensor) -> Tensor:
    """Give a gradient the strides of `like`, as `backward()` does for `.grad` and `autograd.grad` does not."""
    if gradient.layout == torch.strided and gradient.stride() == like.stride() and gradient.dtype == like.dtype:
        return gradient
    return torch.empty_like(like).copy_(gradient.to_dense())


def _reached(gradients: Sequence[Tensor | None], *columns: Sequence[Tensor | None]) -> list[list[Tensor]]:
    return [
        [t for t, g in zip(column, gradients, strict=True) if g is not None and t is not None] for column in columns
    ]
