"""Metrics over all sites' held-out rows, from the sums that each site sends."""

import math
from collections.abc import Iterable

import torch

from fedunlearn.core.messages import Evaluated
from fedunlearn.core.task import Task
from fedunlearn.core.tensors import finite, unflatten


def check(task: Task, reply: Evaluated) -> None:
    """Raise ValueError on sums that no rows could give."""
    size, sums = sum(math.prod(form.shape) for form in task.summed.values()), reply.sums
    if sums.shape != (size,) or sums.dtype != torch.float64 or not finite(sums) or (sums < 0).any():
        raise ValueError(f"its sums are not {size} finite numbers, none of them negative")


def metrics(task: Task, replies: Iterable[Evaluated]) -> dict[str, float]:
    """Pool checked replies. A row adds only so much to a sum, whatever its site claims."""
    rows, total = 0, task.zeros()
    for reply in replies:
        rows += reply.rows
        claims = unflatten(reply.sums, [each.shape for each in total.values()])
        for (name, form), claimed in zip(task.summed.items(), claims, strict=True):
            total[name] += form.bounded(claimed, reply.rows)
    return task.metrics(rows, total) if rows else {}
