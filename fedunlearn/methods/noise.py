"""Gaussian noise from a source of random bytes, such as the operating system's."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

Entropy = Callable[[int], bytes]


def uniform(count: int, entropy: Entropy) -> Tensor:
    """Draw numbers strictly between 0 and 1, in float64."""
    bits = np.frombuffer(entropy(8 * count), np.uint64) >> np.uint64(12)
    return torch.from_numpy((bits + 0.5) / 2.0**52)


@dataclass(frozen=True)
class GaussianMechanism:
    """Noise whose standard deviation is `multiplier` times the L2 sensitivity. `privacy` finds the multiplier."""

    multiplier: float
    entropy: Entropy = secrets.token_bytes

    def noise(self, shape: torch.Size, sensitivity: float) -> Tensor:
        """Draw noise of this shape, in float64."""
        normal: Tensor = torch.special.ndtri(uniform(shape.numel(), self.entropy))
        return self.multiplier * sensitivity * normal.view(shape)
