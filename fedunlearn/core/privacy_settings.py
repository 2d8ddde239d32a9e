"""The `[privacy]` settings."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from fedunlearn.core.section import MAY_CHANGE, Rate, Section

MIN_NOISE, MAX_NOISE = 0.1, 1000.0


class Privacy(Section):
    noise: Rate = None
    """The noise's standard deviation over `clip`. Setting it turns private training on."""
    clip: float = Field(1.0, ge=1e-6, le=1e6)
    budget: Annotated[float, MAY_CHANGE] = Field(16.0, gt=0)
    delta: float = Field(1e-5, gt=0, lt=1)

    @model_validator(mode="after")
    def _has_noise(self) -> Self:
        if self.noise and not MIN_NOISE <= self.noise <= MAX_NOISE:
            raise ValueError(f"noise must be from {MIN_NOISE:g} to {MAX_NOISE:g}. 1 to 4 is usual")
        if not self.noise and any(value != Privacy.model_fields[name].default for name, value in self):
            raise ValueError("training is private only with privacy.noise. Set that too, or leave the others out")
        return self
