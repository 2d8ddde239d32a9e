"""DP-SGD (Abadi et al., 2016): each step samples rows, clips each one's gradient, and adds noise to their sum.

    g = (Σ gᵢ · min(1, C / |gᵢ|) + N(0, σ²C²)) / (q·n)

A step is the sampled Gaussian mechanism for one row added or removed, where the number of rows `n` is public.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor

from fedunlearn.core.limits import MAX_ROWS
from fedunlearn.core.messages import Train, Trained
from fedunlearn.methods.noise import GaussianMechanism, uniform


class TrainedPrivately(Trained):
    spent: float = Field(ge=0)
    """The client's total ε, this round included."""


class TrainPrivately(Train):
    message_type = "train.private"
    reply: ClassVar[type[Trained]] = TrainedPrivately
    ahead: int = Field(0, ge=0, le=MAX_ROWS)
    """How many more rounds this work needs of the client. It starts only if its budget pays for them all."""


@dataclass(frozen=True)
class PrivateStep:
    rows: int
    rate: float
    """Each row's chance of being in the batch."""
    clip: float
    mechanism: GaussianMechanism

    def sample(self) -> Tensor:
        """Draw a batch's positions, each row by itself. The batch may be empty."""
        return (uniform(self.rows, self.mechanism.entropy) < self.rate).nonzero()[:, 0]

    def gradient(self, of_each_row: Iterable[Tensor], like: Tensor) -> Tensor:
        """Turn the batch's flat gradients into one. A row whose gradient is not finite adds nothing."""
        total = torch.zeros_like(like, dtype=torch.float32)
        for gradient in of_each_row:
            if 0 < (length := float(gradient.float().norm())) < math.inf:
                total.add_(gradient, alpha=min(1.0, self.clip / length))
        noised = self.mechanism.noise(total.shape, self.clip).add_(total.cpu())
        return noised.div_(self.rate * self.rows).to(total)
