"""What a client must leave out."""

from pydantic import BaseModel


class Omitted(BaseModel, frozen=True):
    """The rows and classes that a client must leave out. It comes with every task, so a restart cannot lose it."""

    rows: tuple[str, ...] = ()
    classes: tuple[int, ...] = ()
    """Positions in the class list."""


NOTHING = Omitted()
