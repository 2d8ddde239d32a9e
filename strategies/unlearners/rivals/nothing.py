"""Drop the target from later rounds and change nothing: what any test of forgetting must flag."""

from torch import Tensor

from fedunlearn.strategies.unlearners.rivals.base import Lab, Rival


class Nothing(Rival):
    name = "none"

    def forget(self, lab: Lab) -> Tensor:
        return lab.weights
