"""Gradients and curvature of logged steps, at any weights, without disturbing the training run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedunlearn.methods.lmcleaner.curvature import Curvature, Objective
from fedunlearn.methods.lmcleaner.propagation import Response
from fedunlearn.online.batches import Batch
from fedunlearn.online.log import Buffers, Entry
from fedunlearn.online.training import Training

Loss = Callable[[Any, Any], Tensor]
"""`loss(model, batch)`: the scalar that the loop differentiates for one batch."""

Skip = tuple[int, int]
"""The step, and the `attempt` of the batches that were skipped together before it."""


class Derivatives:
    """Differentiates the loss of logged steps. Vectors in and out are this rank's part. `model` is never sharded."""

    def __init__(self, training: Training, model: nn.Module, loss: Loss, stand_ins: Sequence[Any]) -> None:
        self.training, self._model, self._loss, self.stand_ins = training, model, loss, stand_ins
        self._modules = list(model.modules())
        self._borrowed: dict[str, Tensor] = {}

    @contextmanager
    def session(self) -> Iterator[None]:
        """Put the random state and the modules' modes back after the block. Call the other methods inside it."""
        training = self.training
        random, modes = training.random(), training.modes()
        if self._model is not training.module:
            training.ranks.release()
            others = {name: p for name, p in training.module.named_parameters() if name not in training.names}
            self._borrowed = {name: training.ranks.full(p) for name, p in others.items()}
            self._borrowed |= {name: buffer.clone() for name, buffer in training.module.named_buffers()}
        try:
            yield
        finally:
            self._borrowed = {}
            self._set(random, modes)

    def gradient(self, entry: Entry, weights: Tensor, buffers: Buffers, reached: set[int] | None = None) -> Tensor:
        """Compute the gradient that the loop gets from these batches.

        It advances any `buffers` in place, and adds to `reached` the places of the parameters that get a gradient.
        """
        theta = self.training.ranks.whole(weights)
        total = torch.zeros_like(theta)
        for batch in entry.batches:
            objective = self._objective(entry, batch, buffers, batch.scale, reached)
            if batch.counts:
                total.add_(objective.gradient(theta), alpha=1 / batch.scale)
            elif buffers:
                _forward(objective, batch, theta)
        return self.training.ranks.mean(total)

    def overflows(self, entry: Entry, weights: Tensor) -> set[Skip]:
        """Find the entry's skips for which this rank finds no finite loss and gradient."""
        theta, found = self.training.ranks.whole(weights), set()
        for batch in entry.batches:
            if not batch.counts and batch.data is not None:
                objective = self._objective(entry, batch, {}, 1.0 if batch.fate == "unused" else batch.scale)
                if not _is_finite(objective, theta):
                    found.add((entry.step, batch.attempt))
        return found

    def advance(self, entry: Entry, weights: Tensor, buffers: Buffers) -> None:
        """Move running statistics as this step's forward passes do."""
        theta = self.training.ranks.whole(weights)
        for batch in entry.batches:
            _forward(self._objective(entry, batch, buffers), batch, theta)

    def curvature(self, curvature: Curvature, entry: Entry, weights: Tensor, v: Tensor) -> Iterator[Response]:
        """Build an operator for each batch, lazily: with gradient accumulation the graphs may not fit together."""
        theta, start = map(self.training.ranks.whole, (weights, v))
        return (
            curvature.at(self._objective(entry, batch, {}), theta, start=start, seed=entry.step)
            for batch in entry.batches
            if batch.counts
        )

    def product(self, operators: Iterable[Response], v: Tensor) -> Tensor:
        whole = self.training.ranks.whole(v)
        products = map(lambda operator: operator(whole), operators)  # noqa: C417  (a loop would keep a graph)
        return self.training.ranks.mean(sum(products, torch.zeros_like(whole)))

    def _objective(
        self, entry: Entry, batch: Batch, buffers: Buffers, scale: float = 1.0, reached: set[int] | None = None
    ) -> Objective:
        data = self.stand_ins[entry.step % len(self.stand_ins)] if batch.data is None else batch.data

        def loss(model: nn.Module) -> Tensor:
            self._set(batch.random, batch.modes)
            if reached is not None:
                leaves = dict(model.named_parameters())
                for i, name in enumerate(self.training.names):
                    leaves[name].register_hook(partial(_note, reached, i))
            value = batch.weight * self._loss(model, data)
            return value if scale == 1 else value * torch.tensor(scale, device=value.device)

        return Objective(self._model, self.training.names, loss, {**self._borrowed, **buffers})

    def _set(self, random: tuple[Tensor, ...], modes: tuple[bool, ...]) -> None:
        self.training.set_random(random)
        for module, mode in zip(self._modules, modes, strict=True):
            if module.training != mode:
                module.training = mode


def _forward(objective: Objective, batch: Batch, theta: Tensor) -> None:
    try:
        objective.value(theta)
    except Exception:
        if batch.counts:  # otherwise this error may be why the loop skipped it
            raise


def _is_finite(objective: Objective, theta: Tensor) -> bool:
    try:
        return bool(objective.value(theta).isfinite().all() and objective.gradient(theta).isfinite().all())
    except Exception:  # a batch that cannot be run is skipped whatever the weights are
        return False


def _note(reached: set[int], place: int, gradient: Tensor | None) -> None:
    if gradient is not None:
        reached.add(place)
