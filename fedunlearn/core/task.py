"""What a model is trained to do: its loss, its metrics, and how far two models' outputs lie apart."""

from collections.abc import Mapping
from typing import Protocol

import torch.nn.functional as F
from torch import Tensor


class Task(Protocol):
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Compute a batch's mean loss."""

    def sums(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        """Sum the figures that the metrics need, so that sites can pool them without moving rows."""

    def metrics(self, rows: int, sums: Mapping[str, float]) -> dict[str, float]:
        """Turn the pooled sums over some rows into metrics."""

    def divergence(self, outputs: Tensor, reference: Tensor) -> float:
        """Measure how far a model's outputs lie from a reference model's, on average over rows."""

    def predictions(self, outputs: Tensor) -> Tensor:
        """Turn a model's outputs into what `predict` returns."""


class Classification:
    """One class for each row. Outputs are logits, and targets are positions in the class list."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets)

    def sums(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        return {"correct": int((outputs.argmax(1) == targets).sum())}

    def metrics(self, rows: int, sums: Mapping[str, float]) -> dict[str, float]:
        return {"accuracy": sums.get("correct", 0) / rows}

    def divergence(self, outputs: Tensor, reference: Tensor) -> float:
        """Compute KL(reference ‖ outputs). Probabilities are floored, so that a masked class has a finite cost.

        >>> import torch
        >>> round(Classification().divergence(torch.tensor([[0.0, 0.0]]), torch.tensor([[9.0, -9.0]])), 3)
        0.693
        """
        ours, theirs = (s.double().softmax(1).clamp(min=1e-12).log() for s in (outputs, reference))
        return max(0.0, float(F.kl_div(ours, theirs, log_target=True, reduction="batchmean")))

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(1)


CLASSIFICATION: Task = Classification()
