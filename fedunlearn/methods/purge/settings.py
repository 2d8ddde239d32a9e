"""The `[purge]` settings."""

from typing import Literal

from pydantic import Field

from fedunlearn.core.section import Count, Location, Names, Section

MAX_SLICES = 1000


class PurgeSettings(Section):
    transfer: Location = None
    transfer_share: float = Field(0.2, gt=0, lt=1)
    students: int = Field(4, ge=1)
    slices: int = Field(1, ge=1, le=MAX_SLICES)
    labels: Literal["incremental", "every-teacher", "one-teacher"] = "incremental"
    corrections: bool = True
    temperature: float = Field(2.0, ge=1, le=100)
    shift: float = Field(0.075, ge=0, le=0.5)
    batch_size: int = Field(32, ge=2)
    student_epochs: Count = None
    student_lr: float = Field(0.002, gt=0)
    teacher_models: Names = ()
    """Each is "CLIENT=MODEL", or a model alone for all the other clients."""
    teacher_slices: int = Field(3, ge=1, le=MAX_SLICES)
    teacher_epochs: Count = None
    teacher_lr: float = Field(0.002, gt=0)

    def teacher_architectures(self) -> dict[str, str]:
        """Give the model of each client that has its own, and under "" any model for the rest.

        >>> PurgeSettings(**{"teacher-models": "cnn, 3=nets:small"}).teacher_architectures()
        {'': 'cnn', '3': 'nets:small'}
        """
        pairs = (item.rpartition("=") for item in self.teacher_models)
        return {client.strip(): name.strip() for client, _, name in pairs}
