"""Figures for one model, or for its gap to a reference."""

import torch.nn.functional as F
from torch import Tensor, nn

from fedunlearn.data.rows import Rows
from fedunlearn.models.inference import correct, logits


def accuracy(model: nn.Module, rows: Rows) -> float:
    return correct(model, rows) / len(rows)


def divergence(model: nn.Module, reference: nn.Module, x: Tensor) -> float:
    """The mean over rows of KL(reference ‖ model)."""
    ours, theirs = (logits(m, x).double().log_softmax(1) for m in (model, reference))
    return float(F.kl_div(ours, theirs, log_target=True, reduction="batchmean"))
