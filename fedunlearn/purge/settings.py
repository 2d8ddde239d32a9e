"""The `[purge]` settings."""

from typing import Literal

from pydantic import Field

from fedunlearn.settings.section import Section

MAX_SLICES = 1000


class Purge(Section):
    transfer: str = ""
    transfer_share: float = Field(0.2, gt=0, lt=1)
    students: int = Field(4, ge=1)
    slices: int = Field(1, ge=1, le=MAX_SLICES)
    labels: Literal["incremental", "every-teacher", "one-teacher"] = "incremental"
    corrections: bool = True
    temperature: float = Field(2.0, ge=1, le=100)
    shift: float = Field(0.075, ge=0, le=0.5)
    batch_size: int = Field(32, ge=2)
    student_epochs: int = Field(0, ge=0)
    student_lr: float = Field(0.002, gt=0)
    teacher_models: str = ""
    teacher_slices: int = Field(3, ge=1, le=MAX_SLICES)
    teacher_epochs: int = Field(0, ge=0)
    teacher_lr: float = Field(0.002, gt=0)
