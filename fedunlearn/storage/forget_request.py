"""A request in the caller's words: the HTTP body, and what the command and Python calls turn into."""

from typing import Any, Self

from pydantic import Field, ValidationError

from fedunlearn.errors import Refused, first_problem
from fedunlearn.methods.table import RequestOptions
from fedunlearn.storage.request import Id, Request, Target


class ForgetRequest(RequestOptions, Target, frozen=True):
    method: Id | None = None
    hold: bool | None = Field(None, description="Keep the old state until a commit, so that a restore can undo this.")
    dry_run: bool = Field(False, description="Report the work, and change nothing.")

    @classmethod
    def checked(cls, **fields: Any) -> Self:
        try:
            return cls(**fields)
        except ValidationError as error:
            raise Refused(f"{first_problem(error.errors())}.") from None

    def request(self, asked_by: str) -> Request:
        target = Target(**{name: getattr(self, name) for name in Target.model_fields})
        return Request(target=target, asked_by=asked_by, method=self.method, hold=self.hold or None, **self.options)
