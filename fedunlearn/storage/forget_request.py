"""A request in the caller's words: the HTTP body, and what the command and Python calls turn into."""

import re
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, model_validator

from fedunlearn.errors import Refused, first_problem
from fedunlearn.methods.table import RequestOptions
from fedunlearn.storage.request import Id, Request, Target

MIN_TELLING_LENGTH = 4
"""A shorter id may stand in a reference by chance."""


class ForgetRequest(RequestOptions, Target, frozen=True):
    reference: Annotated[str, Field(min_length=1, max_length=256)] | None = Field(
        None, description="Your own ticket for this request, which the receipt keeps."
    )
    method: Id | None = None
    hold: bool | None = Field(None, description="Keep the old state until a commit, so that a restore can undo this.")
    dry_run: bool = Field(False, description="Report the work, and change nothing.")

    @model_validator(mode="after")
    def _no_id_in_the_reference(self) -> Self:
        text = (self.reference or "").casefold()
        for subject in (name.casefold() for name in self.subjects or () if len(name) >= MIN_TELLING_LENGTH):
            if subject in text and re.search(rf"(?<![^\W_]){re.escape(subject)}(?![^\W_])", text):
                raise ValueError(
                    "the reference holds the person's id, and a receipt is kept for good. Leave the id out"
                )
        return self

    @classmethod
    def checked(cls, **fields: Any) -> Self:
        try:
            return cls(**fields)
        except ValidationError as error:
            raise Refused(f"{first_problem(error.errors())}.") from None

    @property
    def target(self) -> Target:
        return Target.model_construct(**{name: getattr(self, name) for name in Target.model_fields})

    def request(self, target: Target, asked_by: str) -> Request:
        """Make the request for `target`, which is this one's as the run stores it."""
        given = {"method": self.method, "reference": self.reference, "hold": self.hold or None, **self.options}
        return Request(target=target, asked_by=asked_by, **given)
