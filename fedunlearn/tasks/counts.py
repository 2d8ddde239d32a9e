"""Metrics from counts that add up over sites: each class's hits and misses, and histograms of its scores."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fedunlearn.core.schema import Label

MAX_BINS, MIN_BINS, ALL_BINS = 512, 16, 1 << 15
"""The bins of one class's histogram, and of all classes' together. They keep a site's reply small."""
MAX_LOG_ODDS = 30.0


def confusion(predicted: Tensor, true: Tensor, classes: int) -> Tensor:
    """Count each class's true positives, false positives and false negatives.

    >>> confusion(torch.tensor([0, 0, 1]), torch.tensor([0, 1, 1]), classes=2).tolist()
    [[1, 1], [1, 0], [0, 1]]
    """
    right = predicted == true
    return torch.stack([some.bincount(minlength=classes) for some in (true[right], predicted[~right], true[~right])])


def f1(hits: Tensor, extra: Tensor, missed: Tensor) -> Tensor:
    """Compute each class's F1, which over pixels is called Dice. It is NaN for a class that is never seen or said."""
    return 2 * hits / (2 * hits + extra + missed)


def bins(classes: int) -> int:
    return max(MIN_BINS, min(MAX_BINS, ALL_BINS // classes))


def histograms(log_odds: Tensor, positive: Tensor) -> Tensor:
    """Count scores, rows × classes, into bins: for each class, those of its negatives and then of its positives.

    Bins are narrowest near even odds, and widen as a logarithm, so that a confident model's rows are still told apart.
    """
    classes, size = log_odds.shape[1], bins(log_odds.shape[1])
    place = (log_odds.nan_to_num().asinh() / math.asinh(MAX_LOG_ODDS) + 1) * size / 2
    index = place.clamp(0, size - 1).long() + size * (positive + 2 * torch.arange(classes))
    return index.flatten().bincount(minlength=2 * size * classes).view(classes, -1)


def auc(counted: Tensor) -> Tensor:
    """Compute each class's chance that a positive outscores a negative. Two in one bin count as a tie."""
    negatives, positives = counted.chunk(2, 1)
    return (positives * (negatives.cumsum(1) - negatives / 2)).sum(1) / (positives.sum(1) * negatives.sum(1))


def named(classes: Sequence[Label], values: Tensor) -> dict[str, float]:
    return {str(label): value for label, value in zip(classes, values.tolist(), strict=True) if math.isfinite(value)}


def means(**by_class: Tensor) -> dict[str, float]:
    """Average each metric over the classes for which it is defined, and leave out one that is defined for none."""
    defined = {name: values[values.isfinite()] for name, values in by_class.items()}
    return {name: float(values.mean()) for name, values in defined.items() if len(values)}
