"""NoT (Khalil et al., 2025): negate the first layer, which breaks how the layers fit together, and train on."""

from dataclasses import dataclass

from torch import Tensor

from fedunlearn.strategies.unlearners.rivals.base import Lab, Rival


@dataclass
class NoT(Rival):
    name = "not"
    recovery: float = 1 / 2

    def forget(self, lab: Lab) -> Tensor:
        weights, layout = lab.weights, lab.log.layout
        for spec in layout.layers[0]:
            weights[layout.spans[spec]] *= -1
        return lab.train(weights, lab.share(self.recovery))
