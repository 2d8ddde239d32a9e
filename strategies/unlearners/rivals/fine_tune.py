"""More rounds with the others, in the hope that the target fades."""

from dataclasses import dataclass

from torch import Tensor

from fedunlearn.strategies.unlearners.rivals.base import Lab, Rival


@dataclass
class FineTune(Rival):
    name = "fine-tune"
    recovery: float = 1 / 3
    """The rounds to train, as a share of the run's."""

    def forget(self, lab: Lab) -> Tensor:
        return lab.train(lab.weights, lab.share(self.recovery))
