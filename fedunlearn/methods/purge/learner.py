"""Training in slices, for teachers and students alike: the same checkpoint and rows give the same bytes."""

import math
from collections.abc import Callable, Mapping
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedunlearn.core import lazy, seeding
from fedunlearn.core.optimizers import Adam
from fedunlearn.core.tensors import finite, seeded
from fedunlearn.errors import FedUnlearnError
from fedunlearn.methods.purge.jitter import Jitter
from fedunlearn.methods.purge.settings import PurgeSettings

MODEL = "model."


class Learner:
    """A model and its Adam state. `role` and `name` decide its initial weights, its batches and its dropout."""

    def __init__(
        self,
        build: Callable[[int], nn.Module],
        shape: tuple[int, ...],
        settings: PurgeSettings,
        seed: int,
        role: Literal["teacher", "student"],
        name: str | int,
    ) -> None:
        """Make a new learner. `build` makes the model from a seed, for rows of this `shape`."""
        self._names, self._role = (seed, role, name), role
        self._lr = settings.teacher_lr if role == "teacher" else settings.student_lr
        self.model, self._batch_size = build(seeding.seed_for(*self._names)), settings.batch_size
        self._device = next(self.model.parameters()).device
        self._jitter = Jitter.for_model(self.model, shape, settings.shift)
        self._parameters: list[Tensor] = [p for p in self.model.parameters() if p.requires_grad]
        self._adam = Adam(self._parameters)

    def checkpoint(self, last: bool) -> dict[str, Tensor]:
        """Copy the state. Nothing is trained on from the last checkpoint, so it omits the optimiser's."""
        return {name: t.to("cpu", copy=True).contiguous() for name, t in self._state(last).items()}

    def restore(self, checkpoint: Mapping[str, Tensor]) -> None:
        state = self._state(last=all(name.startswith(MODEL) for name in checkpoint))
        if {name: t.shape for name, t in state.items()} != {name: t.shape for name, t in checkpoint.items()}:
            raise FedUnlearnError(f"the {self._role}'s model is no longer the one that this run was started with.")
        for name, tensor in state.items():
            tensor.copy_(checkpoint[name])

    def fit(
        self,
        number: int,
        epochs: int,
        x: Tensor | lazy.Lazy,
        targets: Tensor,
        keys: seeding.Keys,
        adjust: Callable[[Tensor], Tensor],
    ) -> None:
        """Train for slice `number` on the rows so far, with `adjust` applied to each batch's logits.

        `targets` are classes or soft labels. On soft labels the loss is the KL divergence, plus a constant.
        """
        if not len(x):
            return
        x, targets = x.to(self._device) if isinstance(x, Tensor) else x, targets.to(self._device)
        batches = max(1, min(math.ceil(len(x) / self._batch_size), len(x) // 2))
        self.model.train(len(x) > 1)  # BatchNorm cannot take the variance of one row
        shifts = seeding.generator(*self._names, "shift", number)
        with seeded(seeding.seed_for(*self._names, "dropout", number)):
            for epoch in range(epochs):
                order = torch.from_numpy(seeding.order(keys, *self._names, number, epoch)).to(self._device)
                for position, batch in enumerate(order.tensor_split(batches)):
                    inputs = lazy.batch(x, batch, keys, *self._names, number, epoch).to(self._device)
                    loss = F.cross_entropy(adjust(self.model(self._jitter(inputs, shifts))), targets[batch])
                    self.model.zero_grad()
                    loss.backward()
                    lr = self._lr * (1 - (epoch + position / batches) / epochs)
                    self._adam.step([parameter.grad for parameter in self._parameters], lr)
        if not all(finite(parameter.detach()) for parameter in self._parameters):
            raise FedUnlearnError(f"a {self._role}'s loss diverged; try a lower purge.{self._role}-lr.")

    def _state(self, last: bool) -> dict[str, Tensor]:
        states = zip(self._adam.means, self._adam.squares, self._adam.steps, strict=True)
        moments = {f"adam.{i}.{j}": t for i, state in enumerate(states) for j, t in enumerate(state)}
        return self.model.state_dict(prefix=MODEL) | ({} if last else moments)
