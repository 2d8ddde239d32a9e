"""Figures for one model, or for its gap to a reference."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedunlearn.data.rows import Rows
from fedunlearn.models.inference import correct, logits


def accuracy(model: nn.Module, rows: Rows) -> float:
    return correct(model, rows) / len(rows)


def divergence(model: nn.Module, reference: nn.Module, x: Tensor) -> float:
    return kl(logits(model, x), logits(reference, x))


def kl(scores: Tensor, reference: Tensor) -> float:
    """The mean over rows of KL(reference ‖ scores), from logits. Probabilities are floored at 1e-12, so that a
    masked class costs much, but not without bound.

    >>> round(kl(torch.tensor([[0.0, 0.0]]), torch.tensor([[9.0, -9.0]])), 3)
    0.693
    """
    ours, theirs = (s.double().softmax(1).clamp(min=1e-12).log() for s in (scores, reference))
    return max(0.0, float(F.kl_div(ours, theirs, log_target=True, reduction="batchmean")))


def margins(scores: Tensor, y: Tensor) -> Tensor:
    """The log-odds of the true class: the loss, on a scale where it is about Gaussian."""
    return scores.gather(1, y[:, None])[:, 0] - scores.scatter(1, y[:, None], -torch.inf).logsumexp(1)
