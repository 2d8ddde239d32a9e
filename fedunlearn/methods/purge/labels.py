"""Soft labels: what a teacher says about transfer rows, and how several teachers' labels become one."""

import torch
from torch import Tensor

TOLERANCE = 1e-3


def soften(logits: Tensor, counts: Tensor, temperature: float) -> Tensor:
    """Turn logits into probabilities, with no mass on a class that the teacher has no row of.

    >>> soften(torch.tensor([[1.0, 1.0, 9.0]]), counts=torch.tensor([5, 2, 0]), temperature=2)
    tensor([[0.5000, 0.5000, 0.0000]])
    """
    return (logits / temperature).masked_fill(counts == 0, -torch.inf).softmax(1)


def mix(labels: Tensor, counts: Tensor) -> Tensor:
    """Average labels of teachers × rows × classes, weighting each teacher, per class, by the root of its count.

    >>> labels = torch.tensor([[[0.5, 0.5]], [[1.0, 0.0]]])
    >>> mix(labels, counts=torch.tensor([[1, 4], [1, 0]]))
    tensor([[0.6000, 0.4000]])
    """
    weights = counts.double().sqrt()
    mean = (labels * weights[:, None]).sum(0) / weights.sum(0).clamp(min=1)
    return (mean / mean.sum(1, keepdim=True)).float()


def check(labels: Tensor, counts: Tensor, rows: int, classes: int) -> None:
    """Raise ValueError unless these are a teacher's labels for `rows` rows, or none from one that has no data."""
    if counts.dtype != torch.int64 or counts.shape != (classes,) or counts.min() < 0:
        raise ValueError(f"its class counts are not {classes} whole numbers of zero or more")
    shape = (rows if counts.any() else 0, classes)
    if labels.dtype != torch.float32 or labels.shape != shape:
        raise ValueError(f"its soft labels are {labels.dtype} of shape {tuple(labels.shape)}, not float32 of {shape}")
    if (labels < 0).any() or not ((labels.sum(1) - 1).abs() <= TOLERANCE).all():
        raise ValueError("its soft labels are not probabilities: each row must be non-negative and sum to 1")
    if labels[:, counts == 0].any():
        raise ValueError("its soft labels give mass to a class that it counts no row of")
