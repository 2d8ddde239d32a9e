"""Training in slices, for teachers and students alike: the same checkpoint and rows give the same bytes."""

import math
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from fedunlearn import compute, draws
from fedunlearn.errors import FedUnlearnError
from fedunlearn.ledger.manifest import Brief
from fedunlearn.models.building import BUILT_IN, build
from fedunlearn.optimizers import Adam
from fedunlearn.purge.jitter import Jitter

MODEL = "model."


class Learner:
    """A model and its Adam state. `role` and `name` decide its initial weights, its batches and its dropout."""

    def __init__(self, brief: Brief, architecture: str, role: str, name: str | int, lr: float) -> None:
        settings = brief.settings
        self._names, self._role = (settings.seed, role, name), role
        self._lr, self._batch_size = lr, settings.purge.batch_size
        self._device = compute.device(settings)
        chosen = settings.model.model_copy(update={"name": architecture})
        self.model = build(chosen, brief.data, brief.home, draws.seed_for(*self._names)).to(self._device)
        if architecture in BUILT_IN:  # it halves a CPU's time in convolutions, but breaks a user's `Tensor.view`
            self.model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._jitter = Jitter.for_model(self.model, brief.data.shape, settings.purge.shift)
        self._parameters: list[Tensor] = [p for p in self.model.parameters() if p.requires_grad]
        self._adam = Adam(self._parameters)

    def checkpoint(self, last: bool) -> dict[str, Tensor]:
        """Nothing is trained on from the last one, so it does without the optimiser's state."""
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
        x: Tensor,
        targets: Tensor,
        keys: draws.Keys,
        adjust: Callable[[Tensor], Tensor],
    ) -> None:
        """Train for slice `number` on the rows so far, with `adjust` applied to each batch's logits.

        `targets` are classes or soft labels. On soft labels the loss is the KL divergence, plus a constant.
        """
        if not len(x):
            return
        x, targets = x.to(self._device), targets.to(self._device)
        batches = max(1, min(math.ceil(len(x) / self._batch_size), len(x) // 2))
        self.model.train(len(x) > 1)  # BatchNorm cannot take the variance of one row
        shifts = draws.generator(*self._names, "shift", number)
        with compute.seeded(draws.seed_for(*self._names, "dropout", number)):
            for epoch in range(epochs):
                order = torch.from_numpy(draws.order(keys, *self._names, number, epoch)).to(self._device)
                for position, batch in enumerate(order.tensor_split(batches)):
                    loss = F.cross_entropy(adjust(self.model(self._jitter(x[batch], shifts))), targets[batch])
                    self._descend(loss, self._lr * (1 - (epoch + position / batches) / epochs))
        if not all(compute.finite(parameter.detach()) for parameter in self._parameters):
            raise FedUnlearnError(f"a {self._role}'s loss diverged; try a lower purge.{self._role}-lr.")

    def _descend(self, loss: Tensor, lr: float) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        loss.backward()
        self._adam.step([parameter.grad for parameter in self._parameters], lr)

    def _state(self, last: bool) -> dict[str, Tensor]:
        states = zip(self._adam.means, self._adam.squares, self._adam.steps, strict=True)
        moments = {f"adam.{i}.{j}": t for i, state in enumerate(states) for j, t in enumerate(state)}
        return self.model.state_dict(prefix=MODEL) | ({} if last else moments)
