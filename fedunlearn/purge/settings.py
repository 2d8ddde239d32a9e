"""The `[purge]` settings."""

from pydantic import Field

from fedunlearn.settings.section import Section


class Purge(Section):
    transfer: str = ""
    transfer_share: float = Field(0.2, gt=0, lt=1)
    students: int = Field(4, ge=1)
    slices: int = Field(1, ge=1)
