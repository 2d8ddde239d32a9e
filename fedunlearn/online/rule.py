"""A logged optimiser step as a pure function. PyTorch's own optimiser does the arithmetic, on copies."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from fedunlearn.core.tensors import flatten, unflatten
from fedunlearn.core.trajectory import TrainState
from fedunlearn.online.log import Entry
from fedunlearn.online.training import Training, named_state


class OptimizerRule:
    def __init__(self, training: Training) -> None:
        self._training = training
        # Kernels round by alignment and strides, so only copies laid out like the originals give their bits.
        self._parameters = [torch.empty_like(training.ranks.local(p.detach())) for p in training.parameters]
        groups = [{"params": [self._parameters[i] for i in group]} for group in training.groups]
        self._optimizer = type(training.optimizer)(groups)  # type: ignore[call-arg]

    @torch.no_grad()
    def __call__(self, entry: Entry, state: TrainState, gradient: Tensor) -> TrainState:
        if entry.gradient is not None:
            state = self._step(entry, state, gradient)
        if entry.noise is None:
            return state
        return TrainState(state.weights + entry.noise.to(state.weights), state.optimizer)

    def trajectory(self, state: TrainState, entries: Iterable[Entry]) -> Iterator[TrainState]:
        """Yield `θ[s]` before each logged step and after the last, rebuilt from the logged gradients."""
        yield state
        for entry in entries:
            state = self(entry, state, entry.unpacked(state.weights))
            yield state

    def _step(self, entry: Entry, state: TrainState, gradient: Tensor) -> TrainState:
        optimizer, parameters = self._optimizer, self._parameters
        self._training.load(state, optimizer, parameters)
        for group, logged in zip(optimizer.param_groups, entry.groups, strict=True):
            group.update(logged, params=group["params"])
        for i, piece in enumerate(unflatten(gradient, self._training.shapes)):
            parameters[i].grad = None if i in entry.unused else torch.empty_like(parameters[i]).copy_(piece)
        if entry.max_norm is not None:
            norm = torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
            torch.nn.utils.clip_grads_with_norm_(parameters, entry.max_norm, self._training.ranks.total_norm(norm))
        optimizer.step()
        return TrainState(flatten(parameters), named_state(optimizer, parameters))
