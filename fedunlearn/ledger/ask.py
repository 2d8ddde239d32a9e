"""A request in the caller's words: the HTTP body, and what the command and Python calls turn into."""

from typing import Any

from pydantic import Field, ValidationError

from fedunlearn.errors import Refused
from fedunlearn.ledger.request import Id, Request, Target
from fedunlearn.privacy import LARGEST_EPSILON
from fedunlearn.settings.definition import CurvatureMode


class Ask(Target):
    method: Id | None = None
    effort: float | None = Field(None, gt=0, le=1, description="The most client work, as a share of retraining's.")
    replay: int | None = Field(None, ge=0, le=10**9, description="Last rounds that `lmcleaner` runs for real.")
    curvature: CurvatureMode | None = Field(None, description="For `lmcleaner`; by default the run's setting.")
    hold: bool | None = Field(None, description="Keep the old state until a commit, so that a restore can undo this.")
    epsilon: float | None = Field(None, gt=0, le=LARGEST_EPSILON, description="Add noise for (ε, δ)-unlearning.")
    delta: float | None = Field(None, gt=0, lt=1)
    dry_run: bool = Field(False, description="Report the work, and change nothing.")

    @classmethod
    def checked(cls, **fields: Any) -> "Ask":
        try:
            return cls(**fields)
        except ValidationError as error:
            problem = error.errors()[0]
            where = f"{problem['loc'][0]}: " if problem["loc"] else ""
            raise Refused(f"{where}{problem['msg'].removeprefix('Value error, ')}.") from None

    def request(self, asked_by: str) -> Request:
        fields = dict(self)
        target = Target(**{name: fields.pop(name) for name in Target.model_fields})
        del fields["dry_run"]
        return Request(target=target, asked_by=asked_by, **fields | {"hold": self.hold or None})
