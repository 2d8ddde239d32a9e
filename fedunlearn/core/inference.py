"""Running a model over rows, a batch at a time."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from fedunlearn.core.lazy import Lazy
from fedunlearn.core.rows import Rows
from fedunlearn.core.task import BATCH, Sums, Task
from fedunlearn.core.tensors import flatten


@torch.no_grad()
def outputs(model: nn.Module, x: Tensor | Lazy, batch: int) -> Iterator[Tensor]:
    device = next(model.parameters()).device
    for part in x.split(batch):
        yield model.eval()(part.to(device)).float().cpu()


def logits(model: nn.Module, x: Tensor | Lazy) -> Tensor:
    """Join the outputs for all rows, where they are known to be small."""
    return torch.cat([*outputs(model, x, BATCH)])


def with_targets(task: Task, model: nn.Module, rows: Rows) -> Iterator[tuple[Tensor, Tensor]]:
    return zip(outputs(model, rows.x, task.batch), rows.y.split(task.batch), strict=True) if rows else iter(())


def sums(task: Task, model: nn.Module, rows: Rows) -> Sums:
    total = task.zeros()
    for batch in with_targets(task, model, rows):
        for name, value in task.sums(*batch).items():
            total[name] += value
    return total


def score(task: Task, model: nn.Module, rows: Rows) -> Tensor:
    """Lay the task's sums over some rows end to end, as a site sends them."""
    return flatten(sums(task, model, rows).values())


def metrics(task: Task, model: nn.Module, rows: Rows) -> dict[str, float]:
    return task.metrics(len(rows), sums(task, model, rows))


def predictions(task: Task, model: nn.Module, x: Tensor | Lazy) -> Tensor:
    return torch.cat([task.predictions(batch) for batch in outputs(model, x, task.batch)])


def divergence(task: Task, ours: Iterable[Tensor], reference: Iterable[Tensor]) -> float:
    """Average the task's divergence over rows, given two models' outputs in the same batches."""
    parts = [(len(batch), task.divergence(batch, other)) for batch, other in zip(ours, reference, strict=True)]
    total = sum(rows for rows, _ in parts)
    return sum(rows / total * mean for rows, mean in parts)


def accuracy(model: nn.Module, rows: Rows) -> float:
    """Measure the share of rows whose class a classifier gets right."""
    return int((logits(model, rows.x).argmax(1) == rows.y).sum()) / len(rows)
