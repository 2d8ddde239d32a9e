"""From clients' noisy sums to Gaussians, from which the server draws features to train on."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedunlearn.fedup.release import BINS, BINS_PER_OCTAVE, Sums, spread

SIGNIFICANT = 2.5
"""Standard deviations of noise that a count must reach to be believed."""


@dataclass(frozen=True)
class Mixture:
    means: Tensor
    shares: Tensor
    """Of each group; zero where the noise could account for its whole count."""
    labels: Tensor
    root: Tensor
    """A square root of the covariance that all groups share."""
    absent: list[int]
    """Classes that these clients are shown to lack."""
    trust: float
    """From 0 to 1: how far the distances between the means are signal rather than noise."""

    def draw(self, rows: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        group = torch.multinomial(self.shares, rows, replacement=True, generator=generator)
        noise = torch.randn(rows, len(self.root), generator=generator)
        return self.means[group] + noise @ self.root, self.labels[group]


def pool(releases: Iterable[tuple[Sums, float]]) -> tuple[Sums, float]:
    """Add releases up as they come. Each has its noise multiplier, and so has the total."""
    total: dict[str, Tensor] = {}
    variance = 0.0
    for release, multiplier in releases:
        total = {name: total[name].add_(part) if total else part.double() for name, part in vars(release).items()}
        variance += multiplier**2
    return Sums(**total), math.sqrt(variance)


def estimate(total: Sums, multiplier: float, classes: int) -> Mixture | None:
    """None where the noise hides every group."""
    counts, width = total.counts, total.sums.shape[1]
    believed = counts > SIGNIFICANT * spread("counts", multiplier)
    if not believed.any():
        return None
    counts = torch.where(believed, counts, 0.0)
    means, shares = total.sums * (believed / counts.clamp(min=1))[:, None], counts / counts.sum()
    # Noise in the means is subtracted from the moment along with them, so it is put back first.
    mean_noise = spread("sums", multiplier) ** 2 * float((shares / counts.clamp(min=1) ** 2).sum())
    within = total.matrix() / counts.sum() - means.T @ (shares[:, None] * means) + mean_noise * torch.eye(width)
    values, vectors = torch.linalg.eigh(within.float())
    # Below the edge of the noise's own spectrum, a direction's variance is unknown: all get their mean.
    edge = spread("moment", multiplier) * math.sqrt(2 * width) / float(counts.sum())
    unknown = values < edge
    values[unknown] = values[unknown].mean().clamp(min=edge / 10)
    between = float((shares * (means - shares @ means).square().sum(1)).sum())
    scale = _typical_length(total.lengths)
    return Mixture(
        means=scale * means.float(),
        shares=shares.float(),
        labels=torch.arange(classes).repeat_interleave(len(counts) // classes),
        root=scale * values.sqrt()[:, None] * vectors.T,
        absent=_absent(total.counts.view(classes, -1), spread("counts", multiplier)),
        trust=max(0.0, 1 - width * mean_noise / between) if between else 0.0,
    )


def _typical_length(histogram: Tensor) -> float:
    """The middle of the fullest stretch of bins."""
    stretches = histogram.unfold(0, 4, 1)
    first = int(stretches.sum(1).argmax())
    mass = stretches[first].clamp(min=1e-9)
    position = first + 0.5 + float((mass * torch.arange(4)).sum() / mass.sum())
    return math.pow(2, (position - BINS / 2) / BINS_PER_OCTAVE)


def _absent(counts: Tensor, noise: float) -> list[int]:
    """Counts that are no more than noise, where the noise is small enough for that to mean something."""
    margin, counts = SIGNIFICANT * noise * math.sqrt(counts.shape[1]), counts.sum(1)
    return ((counts < margin) & (counts + margin < counts.mean() / 2)).nonzero().flatten().tolist()
