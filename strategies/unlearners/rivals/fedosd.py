"""FedOSD (Pan et al., 2025): descend an unlearning loss at right angles to the retained clients' updates."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedunlearn.core.state_dicts import fix_statistics
from fedunlearn.strategies.unlearners.rivals.base import Lab, Rival


@dataclass
class FedOSD(Rival):
    name = "fedosd"
    needs_leaver = needs_classes = True
    step: float = 1.0
    """The unlearning rounds' learning rate, as a share of training's."""
    unlearning: float = 1 / 6
    recovery: float = 1 / 6

    def forget(self, lab: Lab) -> Tensor:
        weights, size, lr = lab.weights, lab.log.layout.weights_size, lab.log.settings.local.lr
        for _ in range(lab.share(self.unlearning)):
            wanted = (lab.at_leaver(descend, weights, lr=self.step * lr) - weights)[:size]
            retained = torch.linalg.qr(lab.round(weights).updates[:, :size].T).Q
            weights[:size] += _same_length(wanted - retained @ (retained.T @ wanted), wanted)
        for _ in range(lab.share(self.recovery)):
            # Recovery would lead back to the old model, so that part of each update is taken out.
            updates, away = lab.round(weights).updates, (weights - lab.weights)[:size]
            for update in updates[:, :size]:
                back = (update @ away).clamp(max=0) / away.square().sum().clamp(min=1e-30)
                update.copy_(_same_length(update - back * away, update))
            weights = fix_statistics(weights + updates.mean(0), lab.log.layout) if len(updates) else weights
        return weights


def _same_length(direction: Tensor, like: Tensor) -> Tensor:
    scaled: Tensor = direction * like.norm() / direction.norm().clamp(min=1e-30)
    return scaled


def descend(model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]], _: Tensor, lr: float) -> None:
    """Descend on `-log(1 - p/2)`, which unlike ascent on cross-entropy is bounded."""
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr)
    for x, y in batches:
        optimizer.zero_grad()
        (-torch.log1p(-model(x).softmax(1).gather(1, y[:, None]) / 2)).mean().backward()
        optimizer.step()
