"""Gradients and curvature of logged steps, at any weights, without disturbing the training run."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fedunlearn.lmcleaner.curvature import Curvature, Objective
from fedunlearn.lmcleaner.propagation import Response
from fedunlearn.lmcleaner.steps.batches import Batch
from fedunlearn.lmcleaner.steps.log import Entry
from fedunlearn.lmcleaner.steps.training import Training

Loss = Callable[[Any, Any], Tensor]
"""`loss(model, batch)`: the scalar that the loop differentiates for one batch."""


class Derivatives:
    """Vectors that go in and come out are this rank's part. `model` is never sharded."""

    def __init__(self, training: Training, model: nn.Module, loss: Loss, stand_ins: Sequence[Any]) -> None:
        self._training, self._model, self._loss, self.stand_ins = training, model, loss, stand_ins
        self._modules = list(model.modules())
        self._borrowed: dict[str, Tensor] = {}

    @contextmanager
    def session(self) -> Iterator[None]:
        """Everything below runs inside this, which puts the random state and the modules' modes back."""
        training = self._training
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

    def gradient(self, entry: Entry, weights: Tensor, buffers: Mapping[str, Tensor]) -> Tensor:
        """What the loop computes from these batches. It advances any `buffers` that are given, in place."""
        theta = self._training.ranks.whole(weights)
        total = torch.zeros_like(theta)
        for batch in entry.batches:
            total += self._objective(entry, batch, buffers).gradient(theta)
        return self._training.ranks.mean(total)

    def advance(self, entry: Entry, weights: Tensor, buffers: Mapping[str, Tensor]) -> None:
        """Move running statistics as this step's forward passes do."""
        theta = self._training.ranks.whole(weights)
        for batch in entry.batches:
            self._objective(entry, batch, buffers).value(theta)

    def curvature(self, curvature: Curvature, entry: Entry, weights: Tensor, v: Tensor) -> Iterator[Response]:
        """An operator a batch, built lazily: with gradient accumulation the graphs may not fit together."""
        theta, start = map(self._training.ranks.whole, (weights, v))
        return (
            curvature.at(self._objective(entry, batch, {}), theta, start=start, seed=entry.step)
            for batch in entry.batches
        )

    def product(self, operators: Iterable[Response], v: Tensor) -> Tensor:
        whole = self._training.ranks.whole(v)
        products = map(lambda operator: operator(whole), operators)  # noqa: C417  (a loop would keep a graph)
        return self._training.ranks.mean(sum(products, torch.zeros_like(whole)))

    def _objective(self, entry: Entry, batch: Batch, buffers: Mapping[str, Tensor]) -> Objective:
        data = self.stand_ins[entry.step % len(self.stand_ins)] if batch.data is None else batch.data

        def loss(model: nn.Module) -> Tensor:
            self._set(batch.random, batch.modes)
            return batch.weight * self._loss(model, data)

        return Objective(self._model, self._training.names, loss, {**self._borrowed, **buffers})

    def _set(self, random: tuple[Tensor, ...], modes: tuple[bool, ...]) -> None:
        self._training.set_random(random)
        for module, mode in zip(self._modules, modes, strict=True):
            if module.training != mode:
                module.training = mode
