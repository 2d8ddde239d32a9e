"""What groups of settings and of request options have in common, and the types of their values.

A command line and Flower's run config have no lists and no `None`. So a list may be spelt as text with commas, and
a value that is left unset as "", or as 0 where it would otherwise be positive.
"""

import csv
import tomllib
from contextlib import suppress
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

IS_PATH, MAY_CHANGE = object(), object()
"""Marks for a setting that may name a file, and for one that a run may change after its start."""


def comma_list(text: str) -> list[str]:
    """Split text at its commas, but not at those in double quotes.

    >>> comma_list('"Paris, Texas", 4,')
    ['Paris, Texas', '4']
    """
    rows = csv.reader(text.splitlines(), skipinitialspace=True)
    return [item.strip() for row in rows for item in row if item.strip()]


def as_list(value: object) -> object:
    if not isinstance(value, str | int | float):
        return () if value is None else value
    with suppress(ValueError, RecursionError):
        if str(value).startswith("["):
            return tomllib.loads(f"list = {value}")["list"]
    return comma_list(str(value))


EMPTY, _ZERO = BeforeValidator(lambda value: None if value == "" else value), AfterValidator(lambda n: n or None)
AS_LIST = BeforeValidator(as_list)
Names = Annotated[tuple[str, ...], AS_LIST]
Text = Annotated[str | None, EMPTY]
Location = Annotated[Text, IS_PATH]
Count = Annotated[int | None, Field(ge=0), EMPTY, _ZERO]
Rate = Annotated[float | None, Field(ge=0), EMPTY, _ZERO]


class Section(BaseModel):
    """A group of settings. It is frozen, spelled with hyphens, and closed to unknown keys."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        alias_generator=lambda name: name.replace("_", "-"),
        serialize_by_alias=True,
    )


class Options(BaseModel, frozen=True):
    """A method's options for one request. Each is `None` unless the request names it."""

    @property
    def asks_for_work(self) -> bool:
        """Whether they ask for more than an earlier, approximate erasure of the same target gave."""
        return False
