"""What a client reveals about its features: one Gaussian mechanism over four sums.

Each row's features are cut to a direction `z` of length 1, so the clipping norm depends on nothing. The row adds

    z to its group's sum,   1 to its group's count,   z zᵀ to the second moment,   1 to the bin of its length.

A group is a class, or a part of one. Every group is released, whether or not the client has rows in it. The
guarantee is (ε, δ)-differential privacy for one row replaced by any other, given the feature extractor. It
covers this release alone, and not training.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedunlearn.methods.noise import GaussianMechanism

BINS, BINS_PER_OCTAVE = 64, 2
"""Lengths from 2⁻¹⁶ to 2¹⁶, from which the server learns the features' scale."""
WEIGHTS = {"sums": 1.0, "counts": 0.4, "moment": 0.8, "lengths": 0.2}
"""Each part is scaled by its weight, noised alike, and scaled back: a heavier part gets less of the noise."""


@dataclass(frozen=True)
class Sums:
    sums: Tensor
    counts: Tensor
    moment: Tensor
    """The upper triangle, with entries off the diagonal times √2, so that its length is the matrix's."""
    lengths: Tensor

    @staticmethod
    def shapes(groups: int, width: int) -> dict[str, tuple[int, ...]]:
        return {"sums": (groups, width), "counts": (groups,), "moment": (width * (width + 1) // 2,), "lengths": (BINS,)}

    def halves(self) -> list[Sums]:
        """Split a release with twice the groups into two. The first takes the parts that are not by group."""
        (sums, more_sums), (counts, more_counts) = self.sums.chunk(2), self.counts.chunk(2)
        return [
            Sums(sums, counts, self.moment, self.lengths),
            Sums(more_sums, more_counts, 0 * self.moment, 0 * self.lengths),
        ]

    def matrix(self) -> Tensor:
        width = self.sums.shape[1]
        (rows, columns), factor = _triangle(width)
        matrix = torch.zeros(width, width, dtype=self.moment.dtype)
        matrix[rows, columns] = matrix[columns, rows] = self.moment / factor.to(self.moment.dtype)
        return matrix


def sensitivity() -> float:
    """Compute the most that replacing one row can move the weighted sums, in L2.

    With `ρ` the cosine between the two rows, the squared move is at most

        2a² + 2b² + 2g² + 2h²               across groups
        a²(2 - 2ρ) + g²(2 - 2ρ²) + 2h²      within one, which peaks at ρ = -a² / 2g²
    """
    a, b, g, h = (WEIGHTS[name] ** 2 for name in ("sums", "counts", "moment", "lengths"))
    rho = max(-1.0, -a / (2 * g))
    return math.sqrt(2 * h + max(2 * (a + b + g), a * (2 - 2 * rho) + g * (2 - 2 * rho**2)))


def spread(part: str, multiplier: float) -> float:
    """Compute the standard deviation of the noise on each entry of a part."""
    return multiplier * sensitivity() / WEIGHTS[part]


def summarise(features: Tensor, labels: Tensor, classes: int, centroids: int) -> Sums:
    """Compute the sums before noise. A row that is not finite, or is all zero, counts with no direction."""
    z = features.double()
    z = torch.where(z.isfinite().all(1, keepdim=True), z, 0.0)
    length = z.norm(dim=1)
    z = z / length.clamp(min=1e-100)[:, None]
    # Random directions from a public seed part a class, so no row's group depends on another row.
    anchors = torch.randn(z.shape[1], centroids, generator=torch.Generator().manual_seed(0)).double()
    group = labels * centroids + (z @ (anchors - anchors.mean(0))).argmax(1)
    bins = (length.log2() * BINS_PER_OCTAVE + BINS / 2).clamp(0, BINS - 1).long()
    (rows, columns), factor = _triangle(z.shape[1])
    return Sums(
        sums=z.new_zeros(classes * centroids, z.shape[1]).index_add_(0, group, z),
        counts=group.bincount(minlength=classes * centroids).double(),
        moment=(z.T @ z)[rows, columns] * factor,
        lengths=bins.bincount(minlength=BINS).double(),
    )


def privatise(exact: Sums, mechanism: GaussianMechanism) -> Sums:
    """Add noise to the sums, and round to float32, as the low bits could tell a sum from its noise."""
    noised = {name: part + mechanism.noise(part.shape, spread(name, 1)) for name, part in vars(exact).items()}
    return Sums(**{name: part.float() for name, part in noised.items()})


def _triangle(width: int) -> tuple[Tensor, Tensor]:
    index = torch.triu_indices(width, width)
    return index, torch.where(index[0] == index[1], 1.0, 2.0).double().sqrt()
