"""The `[data]` settings."""

from typing import Literal

from pydantic import Field

from fedunlearn.settings.section import Section

MAX_CLIENTS = 1_000_000


class Data(Section):
    source: str = "digits"
    test: str = ""
    test_share: float = Field(0.2, ge=0, lt=1)
    id_column: str = ""
    limit: int = Field(0, ge=0)
    clients: int = Field(10, ge=1, le=MAX_CLIENTS)
    partition: Literal["dirichlet", "iid"] = "dirichlet"
    alpha: float = Field(0.5, gt=0)


def is_path(source: str) -> bool:
    """Whether a source or test setting names a file or folder, and so resolves from the experiment's folder."""
    return source not in ("", "digits")
