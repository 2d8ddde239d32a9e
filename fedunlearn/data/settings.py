"""The `[data]` settings."""

import re
from typing import Literal

from pydantic import Field

from fedunlearn.limits import MOST_CLIENTS
from fedunlearn.settings.section import Section

FLOWER_DATASETS = "flwr:"


class Data(Section):
    source: str = "digits"
    test: str = ""
    test_share: float = Field(0.2, ge=0, lt=1)
    id_column: str = ""
    limit: int = Field(0, ge=0)
    clients: int = Field(10, ge=1, le=MOST_CLIENTS)
    partition: str = Field("dirichlet", min_length=1)
    alpha: float = Field(0.5, gt=0)
    label: str = ""
    features: str = ""
    ignore: str = ""
    categories: str = ""
    text: str = ""
    header: Literal["auto", "yes", "no"] = "auto"
    decimal: Literal["auto", ".", ","] = "auto"
    classes: str = ""
    shape: str = Field("", pattern=r"^( *[1-9][0-9]{0,7} *(, *[1-9][0-9]{0,7} *)*)?$")
    kind: Literal["auto", "float", "pixels", "integer"] = "auto"
    reference: str = ""
    unmatched_rows: Literal["stop", "accept"] = "stop"

    @property
    def owner_column(self) -> str:
        """The column that says whose each row is, if the source is split by one."""
        return "" if self.partition in ("dirichlet", "iid") else self.partition.removeprefix("column:")

    @property
    def stated_shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.shape.split(","))) if self.shape else ()


def is_function(source: str) -> bool:
    """
    >>> is_function("task:load"), is_function("flwr:mnist"), is_function("ward:a.csv")
    (True, False, False)
    """
    return bool(re.fullmatch(r"[\w.]+:\w+", source)) and not source.startswith(FLOWER_DATASETS)


def is_path(source: str) -> bool:
    """Whether a source or test setting names a file or folder, and so resolves from the experiment's folder."""
    return source not in ("", "digits") and not source.startswith(FLOWER_DATASETS) and not is_function(source)
