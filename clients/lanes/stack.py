"""Several clients' copies of a model, which take their steps together."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fedunlearn.clients.lanes.operations import VECTOR, Pass
from fedunlearn.clients.lanes.tracing import Program
from fedunlearn.core.layout import Layout, TensorSpec
from fedunlearn.core.optimizers import Update


class Stack:
    """Each lane's weights are one row of a matrix. Rows are padded, so that every lane lies alike in memory."""

    def __init__(
        self, layout: Layout, start: Tensor, seeds: Sequence[int], optimizer: Callable[[list[Tensor]], Update] | float
    ) -> None:
        """`seeds` are for each lane's dropout. A number for `optimizer` is the learning rate of plain SGD."""
        self._layout, size = layout, layout.weights_size
        self._weights = start.new_empty(len(seeds), size + -size % VECTOR)
        self._weights[:, :size], self._weights[:, size:] = start[:size], 0
        self._statistics = start[size:].repeat(len(seeds), 1)
        self._generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        weights = _views(self._weights, layout.weights)
        self._tensors = [view.detach() for view in (*weights, *_views(self._statistics, layout.statistics))]
        # Plain SGD adds its step straight to the weights, which saves two passes over them.
        self._update: Update | None = optimizer([self._weights]) if callable(optimizer) else None
        self._rate = 1.0 if callable(optimizer) else -optimizer
        self._sums = torch.empty_like(self._weights) if self._update else self._weights
        self._into = dict(zip(self._tensors, _views(self._sums, layout.weights), strict=False))

    def step(self, program: Program, x: Tensor, loss: Callable[[Tensor], Tensor]) -> Tensor:
        """Take a step on a batch for each lane. `loss` gives each lane's from the outputs, and that is returned."""
        followed = [t.requires_grad_() for slot, t in enumerate(self._into) if slot not in program.matrices]
        state = Pass(self._generators, {self._tensors[slot] for slot in program.matrices})
        losses = loss(program.run(state, self._tensors, x))
        gradients = iter(torch.autograd.grad(losses.sum(), [*followed, *(y for _, _, y in state.products)]))
        if self._update:
            self._sums.zero_()
        for weight in followed:
            self._into[weight].add_(next(gradients), alpha=self._rate)
        for weight, rows, _ in state.products:
            self._into[weight].baddbmm_(next(gradients).mT, rows, alpha=self._rate)
        if self._update:
            self._update([self._sums])
        return losses.detach()

    def vectors(self) -> Tensor:
        """Give each lane's flat vector. It may share the stack's memory."""
        weights = self._weights[:, : self._layout.weights_size]
        return torch.cat([weights, self._statistics], 1) if self._layout.statistics else weights


def _views(matrix: Tensor, specs: Sequence[TensorSpec]) -> list[Tensor]:
    sizes = [spec.size for spec in specs]
    parts = matrix[:, : sum(sizes)].split(sizes, 1)
    return [part.view(len(matrix), *spec.shape) for part, spec in zip(parts, specs, strict=True)]
