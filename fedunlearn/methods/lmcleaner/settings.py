"""The `[lmcleaner]` settings, and the options of a request to LMCleaner."""

from typing import Annotated, Literal

from pydantic import Field

from fedunlearn.core.section import MAY_CHANGE, Count, Location, Options, Section
from fedunlearn.methods.privacy import MAX_EPSILON

CurvatureMode = Literal["probe", "secant", "ggn", "diag", "low_rank", "exact"]


class LMCleanerSettings(Section):
    curvature: Annotated[CurvatureMode, MAY_CHANGE] = "probe"
    rows: Annotated[Location, MAY_CHANGE] = None
    damping: Annotated[float, MAY_CHANGE] = Field(0.0, ge=0)
    horizon: Annotated[Count, MAY_CHANGE] = None


class LMCleanerOptions(Options, frozen=True):
    effort: float | None = Field(None, gt=0, le=1, description="The most client work, as a share of retraining's.")
    replay: int | None = Field(None, ge=0, le=10**9, description="Last rounds that all run again. 0 asks no client.")
    curvature: CurvatureMode | None = Field(None, description="probe, secant, or ggn, diag, low_rank, exact.")
    epsilon: float | None = Field(None, gt=0, le=MAX_EPSILON, description="Add noise for (ε, δ)-unlearning.")
    delta: float | None = Field(None, gt=0, lt=1, description="The δ of that noise. [default: 1e-5]")

    @property
    def asks_for_work(self) -> bool:
        return bool(self.effort or self.replay or self.epsilon) or super().asks_for_work
