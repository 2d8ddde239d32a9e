"""Optional Gaussian noise over what a correction may have left behind."""

import secrets
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from fedunlearn import noise, privacy
from fedunlearn.ledger.folder import RunFolder
from fedunlearn.ledger.request import Request
from fedunlearn.lmcleaner.propagation import Point

DELTA = 1e-5
CONDITION = "the error of the correction being no larger than the correction itself"


@dataclass(frozen=True)
class Masking:
    epsilon: float
    delta: float
    earlier: list[float]
    """The multipliers of earlier requests' noise."""

    @classmethod
    def of(cls, folder: RunFolder, request: Request) -> "Masking | None":
        if request.epsilon is None:
            return None
        noised = [
            r.details["noise"]
            for r in folder.standing().in_force
            if r.guarantee == "approximate" and "noise" in r.details
        ]
        return cls(request.epsilon, request.delta or DELTA, [record["multiplier"] for record in noised])

    def apply(self, point: Point, logged: Tensor, size: int) -> tuple[Point, dict[str, Any]]:
        """The size of the correction stands as the bound on its error. The rounds that follow see no forgotten
        data, so they keep the guarantee."""
        bound = float((point.weights - logged)[:size].norm())
        multiplier, weights = privacy.noise_multiplier(self.epsilon, self.delta), point.weights.clone()
        weights[:size] += (multiplier * bound * noise.normal(weights[:size].shape, secrets.token_bytes)).to(weights)
        return replace(point, weights=weights), {
            "epsilon": self.epsilon,
            "delta": self.delta,
            "multiplier": multiplier,
            "error_bound": bound,
            "total_epsilon": privacy.total_epsilon([*self.earlier, multiplier], self.delta),
            "conditional_on": CONDITION,
        }
