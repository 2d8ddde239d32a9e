"""Fitting Gaussians to clients' noisy sums, from which the server samples features to train on."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedunlearn.methods.fedup.release import BINS, BINS_PER_OCTAVE, Sums, spread

SIGNIFICANT = 2.5
"""Standard deviations of noise that a count must reach to be believed."""
APART = 2.0
"""Standard deviations by which a suppressed centroid must differ from its class to be pushed away."""


@dataclass
class Pool:
    """The sum of the releases so far."""

    total: Sums | None = None
    multiplier: float = 0.0

    def add(self, release: Sums, multiplier: float) -> None:
        parts = {name: part.double() for name, part in vars(release).items()}
        self.total = Sums(**{n: getattr(self.total, n).add_(p) for n, p in parts.items()} if self.total else parts)
        self.multiplier = math.hypot(self.multiplier, multiplier)


@dataclass(frozen=True)
class Mixture:
    means: Tensor
    shares: Tensor
    """The share of each group; zero where the noise could account for its whole count."""
    labels: Tensor
    pushed: Tensor
    """Whether a group is of suppressed rows, which should no longer get their label."""
    root: Tensor
    """A square root of the covariance that all groups share."""
    absent: list[int]
    """Classes that the retained clients are shown to lack."""
    trust: float
    """From 0 to 1: how far the distances between the means are signal rather than noise."""

    def draw(self, rows: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """Sample features, their labels, and whether each is pushed."""
        group = torch.multinomial(self.shares, rows, replacement=True, generator=generator)
        noise = torch.randn(rows, len(self.root), generator=generator)
        return self.means[group] + noise @ self.root, self.labels[group], self.pushed[group]


def estimate(retained: Pool, suppressed: Pool, classes: int) -> Mixture | None:
    """Fit a mixture to the pooled releases, or give None where the noise hides every retained group."""
    if retained.total is None:
        return None
    pools = [(pool.total, pool.multiplier) for pool in (retained, suppressed) if pool.total]
    groups, width = retained.total.sums.shape
    multipliers = torch.tensor([multiplier for _, multiplier in pools]).repeat_interleave(groups)
    counts, pushed = torch.cat([total.counts for total, _ in pools]), torch.arange(len(multipliers)) >= groups
    counts = torch.where(counts > SIGNIFICANT * spread("counts", 1) * multipliers, counts, 0.0)
    if not counts[:groups].any():
        return None
    weight = (counts > 0) / counts.clamp(min=1)
    means = torch.cat([total.sums for total, _ in pools]) * weight[:, None]
    errors = (spread("sums", 1) * multipliers * weight) ** 2  # the variance of each entry of each mean
    root = _root(pools, means, counts, errors)
    labels = torch.arange(classes).repeat_interleave(groups // classes).repeat(len(pools))
    shares = counts * ~pushed / counts[:groups].sum()
    between = float((shares * (means - shares @ means).square().sum(1)).sum())
    away = counts * (pushed & _is_separated(means, errors, root, (labels[:, None] == labels) & (shares > 0)))
    scale = _typical_length(retained.total.lengths)
    return Mixture(
        means=scale * means.float(),
        shares=(shares + away / away.sum().clamp(min=1) / classes).float(),
        labels=labels,
        pushed=pushed,
        root=scale * root.float(),
        absent=_absent(retained.total.counts.view(classes, -1), spread("counts", retained.multiplier)),
        trust=max(0.0, 1 - width * float(shares @ errors) / between) if between else 0.0,
    )


def _root(pools: list[tuple[Sums, float]], means: Tensor, counts: Tensor, errors: Tensor) -> Tensor:
    width, shares = means.shape[1], counts / counts.sum()
    moment = torch.stack([total.matrix() for total, _ in pools]).sum(0) / counts.sum()
    # Noise in the means is subtracted from the moment along with them, so it is put back.
    within = moment - means.T @ (shares[:, None] * means) + (shares @ errors) * torch.eye(width)
    values, vectors = torch.linalg.eigh(within.float())
    # Below the edge of the noise's own spectrum, a direction's variance is unknown: all get their mean.
    edge = spread("moment", math.hypot(*(m for _, m in pools))) * math.sqrt(2 * width) / float(counts.sum())
    unknown = values < edge
    values[unknown] = values[unknown].mean().clamp(min=edge / 10)
    root: Tensor = values.sqrt()[:, None] * vectors.T
    return root.double()


def _is_separated(means: Tensor, errors: Tensor, root: Tensor, peers: Tensor) -> Tensor:
    """Say whether each group is further from all its `peers` than the noise, and their own spread, explain.

    Rows that look like the rest of their class cannot be pushed away without taking the class along.
    """
    distance, noise = torch.cdist(means, means).square(), means.shape[1] * (errors[:, None] + errors)
    signal = distance - noise
    variance_along = torch.cdist(means @ root.T, means @ root.T).square() / signal.clamp(min=1e-12)
    return (((signal > noise) & (signal > APART**2 * variance_along)) | ~peers).all(1)


def _typical_length(histogram: Tensor) -> float:
    """Find the middle of the fullest stretch of bins."""
    stretches = histogram.unfold(0, 4, 1)
    first = int(stretches.sum(1).argmax())
    mass = stretches[first].clamp(min=1e-9)
    position = first + 0.5 + float((mass * torch.arange(4)).sum() / mass.sum())
    return math.pow(2, (position - BINS / 2) / BINS_PER_OCTAVE)


def _absent(counts: Tensor, noise: float) -> list[int]:
    """List the classes whose counts are no more than noise, where the noise is small enough for that to tell."""
    margin, counts = SIGNIFICANT * noise * math.sqrt(counts.shape[1]), counts.sum(1)
    return ((counts < margin) & (counts + margin < counts.mean() / 2)).nonzero().flatten().tolist()
