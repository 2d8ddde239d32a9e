"""The students as one module."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from fedunlearn.methods.purge.learner import MODEL

MEAN_LABEL = "mean_label"
SMOOTHING = 0.01
"""Added to each class's divisor, as a share of the mean one. A class that was hardly taught has a divisor near
zero, which would turn the students' noise into a prediction."""


class Ensemble(nn.Module):
    """The students' joint prediction, p(c | x) ∝ (Σₖ pₖ(c | x) / Σₖ mₖ(c))ᵀ.

    mₖ is student k's mean soft label, and T is the temperature.

    Students learn softened labels, and the power T takes the softening back out.
    """

    mean_labels: Tensor
    temperature: Tensor

    def __init__(self, students: Mapping[str, nn.Module], mean_labels: Tensor, temperature: Tensor) -> None:
        super().__init__()
        self.students = nn.ModuleDict(students)
        self.register_buffer("mean_labels", mean_labels)
        self.register_buffer("temperature", temperature)

    def forward(self, x: Tensor) -> Tensor:
        votes = torch.stack([(student(x) / self.temperature).softmax(1) for student in self.students.values()])
        taught = self.mean_labels.sum(0)
        scores = votes.sum(0) * (taught > 0) / (taught + SMOOTHING * taught.mean())
        return (self.temperature * scores.clamp(min=torch.finfo(scores.dtype).tiny).log()).log_softmax(1)


def join(students: Mapping[int, Mapping[str, Tensor]], temperature: float) -> dict[str, Tensor]:
    """Build an ensemble's state, from its students' last checkpoints."""
    if not students:
        return {}
    weights = {
        f"students.{number}.{name.removeprefix(MODEL)}": tensor
        for number, checkpoint in students.items()
        for name, tensor in checkpoint.items()
        if name != MEAN_LABEL
    }
    means = torch.stack([students[number][MEAN_LABEL] for number in sorted(students)])
    return weights | {"mean_labels": means, "temperature": torch.tensor(temperature, dtype=torch.float32)}


def assemble(student: Callable[[Mapping[str, Tensor]], nn.Module], state: Mapping[str, Tensor]) -> Ensemble:
    """Build the ensemble whose state this is, in evaluation mode. `student` builds one member from its state."""
    parts: dict[str, dict[str, Tensor]] = {}
    for key, tensor in state.items():
        if key.startswith("students."):
            _, number, name = key.split(".", 2)
            parts.setdefault(number, {})[name] = tensor
    students = {number: student(parts[number]) for number in sorted(parts, key=int)}
    return Ensemble(students, state["mean_labels"].clone(), state["temperature"].clone()).eval()
