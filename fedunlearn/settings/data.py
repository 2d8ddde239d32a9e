"""The `[data]` settings."""

import re
from typing import Annotated, Literal, TypeGuard

from pydantic import AfterValidator, BeforeValidator, Field

from fedunlearn.core import keyed_ids
from fedunlearn.core.limits import MAX_CLIENTS
from fedunlearn.core.section import AS_LIST, IS_PATH, MAY_CHANGE, Count, Location, Names, Section, Text, as_list

FLOWER_DATASETS = "flwr:"


def _black_and_white(ends: tuple[float, ...]) -> tuple[float, ...]:
    if ends and (len(ends) != 2 or ends[0] >= ends[1]):
        raise ValueError('give the value of black and then a greater one for white, such as "0,4095"')
    return ends


def _listed(value: object) -> object:
    """Write a list of columns as text, in which form one name may also hold a comma.

    >>> _listed(["a", "b, c"]), _listed('["a", "b"]'), _listed("[kg] lost")
    ('"a","b, c"', '"a","b"', '[kg] lost')
    """
    if isinstance(value, str) and re.fullmatch(r"\[\s*[\"'].*\]", value):
        value = as_list(value)
    if not isinstance(value, list | tuple):
        return value
    return value[0] if len(value) == 1 else ",".join('"' + str(name).replace('"', '""') + '"' for name in value)


class Data(Section):
    source: Annotated[str, IS_PATH] = "digits"
    test: Location = None
    test_share: float = Field(0.2, ge=0, lt=1)
    id_column: Text = None
    subject_column: Text = None
    subject_ids: Literal["auto", "loose", "exact"] = "auto"
    limit: Count = None
    clients: int = Field(10, ge=1, le=MAX_CLIENTS)
    partition: str = Field("dirichlet", min_length=1)
    alpha: float = Field(0.5, gt=0)
    label: Annotated[Text, BeforeValidator(_listed)] = None
    features: Names = ()
    ignore: Names = ()
    categories: Names = ()
    text: Names = ()
    prompt: Text = None
    response: Text = None
    alternatives: Annotated[Location, MAY_CHANGE] = None
    labelled: bool = Field(True, exclude=True)
    """Whether a table has a column of labels. It follows from the task, and is no setting."""
    header: Literal["auto", "yes", "no"] = "auto"
    separator: Literal["auto", ",", ";", "|", "tab", "space"] = "auto"
    quotes: Literal["auto", "yes", "no"] = "auto"
    sheet: Text = None
    decimal: Literal["auto", ".", ","] = "auto"
    classes: Names = ()
    shape: Annotated[tuple[Annotated[int, Field(ge=1, lt=10**8)], ...], AS_LIST] = ()
    kind: Literal["auto", "float", "pixels", "integer"] = "auto"
    pixel_range: Annotated[tuple[float, ...], AS_LIST, AfterValidator(_black_and_white)] = ()
    reference: Location = None
    unmatched_rows: Annotated[Literal["stop", "accept"], MAY_CHANGE] = "stop"
    row_numbers: Annotated[bool, MAY_CHANGE] = False

    def spelling(self, subject: str) -> str:
        """Spell a subject's id as this run compares it."""
        return keyed_ids.spelling(subject, self.subject_ids == "exact")

    @property
    def owner_column(self) -> str | None:
        """The column that says whose each row is, if the source is split by one."""
        return None if self.partition in ("dirichlet", "iid") else self.partition.removeprefix("column:")


def is_function(source: str) -> bool:
    """Say whether a source names a `module:function`.

    >>> is_function("task:load"), is_function("flwr:mnist"), is_function("ward:a.csv")
    (True, False, False)
    """
    return bool(re.fullmatch(r"[\w.]+:\w+", source)) and not source.startswith(FLOWER_DATASETS)


def is_path(source: str | None) -> TypeGuard[str]:
    """Say whether a source or test setting names a file or folder, and so resolves from the experiment's folder."""
    return bool(source and source != "digits" and not source.startswith(FLOWER_DATASETS) and not is_function(source))
