"""Running a model over rows."""

import torch
from torch import Tensor, nn

from fedunlearn.core.lazy import Lazy
from fedunlearn.core.rows import Rows
from fedunlearn.core.task import CLASSIFICATION, Task

BATCH = 256


@torch.no_grad()
def logits(model: nn.Module, x: Tensor | Lazy) -> Tensor:
    device = next(model.parameters()).device
    return torch.cat([model.eval()(batch.to(device)).float().cpu() for batch in x.split(BATCH)])


def score(task: Task, model: nn.Module, rows: Rows) -> dict[str, float]:
    """Sum the task's figures over some rows."""
    return task.sums(logits(model, rows.x), rows.y) if rows else {}


def accuracy(model: nn.Module, rows: Rows) -> float:
    return CLASSIFICATION.metrics(len(rows), score(CLASSIFICATION, model, rows))["accuracy"]
