"""Gaussian noise from a source of random bytes, such as the operating system's."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

Entropy = Callable[[int], bytes]


def normal(shape: torch.Size, entropy: Entropy) -> Tensor:
    """Standard normal draws, in float64."""
    bits = np.frombuffer(entropy(8 * shape.numel()), np.uint64) >> np.uint64(12)
    draws: Tensor = torch.special.ndtri(torch.from_numpy((bits + 0.5) / 2.0**52))
    return draws.view(shape)
