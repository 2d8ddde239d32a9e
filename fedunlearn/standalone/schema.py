"""What this package needs to know of a run. FedUnlearn passes its schema and settings, and an export their JSON."""

import unicodedata
from typing import Literal, Protocol

Kind = Literal["float", "pixels", "integer"]
Role = Literal["number", "category", "text", "identifier", "empty", "ignored"]

WORDS = 8192
"""How many token ids words are hashed to."""
VERSION = 4
"""The `encoder_version` of a new run."""


class Scale(Protocol):
    @property
    def centre(self) -> float: ...
    @property
    def scale(self) -> float: ...


class InputColumn(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def role(self) -> Role: ...
    @property
    def width(self) -> int: ...
    @property
    def scaling(self) -> Scale | None: ...


class Tokenizing(Protocol):
    @property
    def tokenizer(self) -> str: ...


class Encoding(Protocol):
    """The part of a run's schema that says what its model takes and gives."""

    @property
    def task(self) -> str: ...
    @property
    def classes(self) -> tuple[int | str, ...]: ...
    @property
    def targets(self) -> tuple[InputColumn, ...]: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def kind(self) -> Kind: ...
    @property
    def columns(self) -> tuple[InputColumn, ...]: ...
    @property
    def tokens(self) -> Tokenizing | None: ...
    @property
    def processor(self) -> str: ...
    @property
    def pixel_range(self) -> tuple[float, ...]: ...
    @property
    def encoder_version(self) -> int: ...


class Reading(Protocol):
    """The `[data]` settings that say how a file is read. An export holds these, and no other setting."""

    @property
    def label(self) -> str | None: ...
    @property
    def labelled(self) -> bool: ...
    @property
    def id_column(self) -> str | None: ...
    @property
    def subject_column(self) -> str | None: ...
    @property
    def owner_column(self) -> str | None: ...
    @property
    def features(self) -> tuple[str, ...]: ...
    @property
    def ignore(self) -> tuple[str, ...]: ...
    @property
    def categories(self) -> tuple[str, ...]: ...
    @property
    def text(self) -> tuple[str, ...]: ...
    @property
    def header(self) -> str: ...
    @property
    def separator(self) -> str: ...
    @property
    def quotes(self) -> str: ...
    @property
    def sheet(self) -> str | None: ...
    @property
    def decimal(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def pixel_range(self) -> tuple[float, ...]: ...


def listing(names: list[str]) -> str:
    return ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")


def plain(name: str) -> str:
    """Put the name of a column or a category into the form in which such names are compared.

    >>> plain("  Blood  Type ")
    'blood type'
    """
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def channels_last(shape: tuple[int, ...]) -> bool:
    """Say whether a shape is that of an image with its channels last.

    >>> channels_last((32, 32, 3)), channels_last((3, 32, 32)), channels_last((28, 28))
    (True, False, False)
    """
    return len(shape) == 3 and shape[2] <= 4 < shape[0]


def channels_first(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Give an image's channels, height and width, however it is laid out.

    >>> channels_first((28, 20)), channels_first((28, 20, 3))
    ((1, 28, 20), (3, 28, 20))
    """
    return (1, *shape) if len(shape) == 2 else (shape[2], *shape[:2]) if channels_last(shape) else shape
