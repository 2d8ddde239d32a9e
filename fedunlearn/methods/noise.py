"""Gaussian noise from a source of random bytes, such as the operating system's."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

Entropy = Callable[[int], bytes]


@dataclass(frozen=True)
class GaussianMechanism:
    """Noise whose standard deviation is `multiplier` times the L2 sensitivity. `privacy` finds the multiplier."""

    multiplier: float
    entropy: Entropy = secrets.token_bytes

    def noise(self, shape: torch.Size, sensitivity: float) -> Tensor:
        """Draw noise of this shape, in float64."""
        bits = np.frombuffer(self.entropy(8 * shape.numel()), np.uint64) >> np.uint64(12)
        normal: Tensor = torch.special.ndtri(torch.from_numpy((bits + 0.5) / 2.0**52))
        return self.multiplier * sensitivity * normal.view(shape)
