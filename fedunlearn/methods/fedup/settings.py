"""The `[fedup]` settings."""

from typing import Literal, Self

from pydantic import Field, model_validator

from fedunlearn.core.section import Section, Text
from fedunlearn.methods.privacy import MAX_EPSILON


class FedUPSettings(Section):
    upload: Literal["on-request", "after-training"] = "on-request"
    budget: float = Field(16.0, gt=0)
    epsilon: float = Field(4.0, gt=0, le=MAX_EPSILON)
    delta: float = Field(1e-5, gt=0, lt=1)
    split: Text = None
    centroids: int = Field(1, ge=1, le=64)

    @model_validator(mode="after")
    def _affordable(self) -> Self:
        if self.epsilon > self.budget:
            raise ValueError(f"one release at epsilon {self.epsilon:g} is already past the budget of {self.budget:g}")
        return self
