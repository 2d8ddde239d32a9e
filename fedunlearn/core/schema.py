"""What a federation agrees about its data before training. It is public."""

from collections.abc import Iterable

from pydantic import BaseModel, Field

from fedunlearn.core.task_names import DEFAULT_TASK, LANGUAGE_MODEL, TaskName
from fedunlearn.errors import NotFound, Refused, suggest
from fedunlearn.standalone.schema import VERSION as VERSION
from fedunlearn.standalone.schema import WORDS as WORDS
from fedunlearn.standalone.schema import Kind as Kind
from fedunlearn.standalone.schema import Role as Role
from fedunlearn.standalone.schema import channels_first as channels_first
from fedunlearn.standalone.schema import channels_last as channels_last
from fedunlearn.standalone.schema import listing as listing
from fedunlearn.standalone.schema import plain as plain

Label = int | str

ROLES_VERSION = 2
"""The `roles_version` of a new run."""


class Scaling(BaseModel, frozen=True, allow_inf_nan=False):
    centre: float = 0.0
    """A whole multiple of `scale`."""
    scale: float = Field(1.0, gt=0)
    """A power of two."""


class Column(BaseModel, frozen=True):
    name: str
    role: Role
    """An agreed schema lists only numbers and categories, or only text."""
    width: int = Field(1, ge=1, le=64)
    """How many of the model's inputs it fills."""
    scaling: Scaling | None = None
    in_doubt: bool = False
    """In a party's description: it could be a category as well as an identifier."""


class Tokens(BaseModel, frozen=True):
    tokenizer: str = ""
    """A Hugging Face model's. Without one, words are hashed."""


class Schema(BaseModel, frozen=True):
    task: TaskName = DEFAULT_TASK
    classes: tuple[Label, ...]
    targets: tuple[Column, ...] = ()
    """The numbers that a regression predicts. Its model learns them as they are scaled."""
    shape: tuple[int, ...]
    """The shape of one row, as the model receives it."""
    kind: Kind
    """`pixels` are scaled from 0..255 to 0..1; `integer` reaches the model as int64."""
    columns: tuple[Column, ...] = ()
    """The columns of a table that the model receives, in order."""
    tokens: Tokens | None = None
    """Set where the columns are text, and in a party's description of any table."""
    resized: bool = False
    """Whether the rows are image files, which are brought to `shape` whatever their own size."""
    empty: bool = False
    """In a party's description: it has no rows to describe, so only its classes count."""
    source_sha256: str = ""
    """The hash of a source that is split at random. With other contents, a client id would mean other rows."""
    processor: str = ""
    """The Hugging Face model whose image processor makes the rows."""
    pixel_range: tuple[float, ...] = ()
    """The values of black and white in images of more than 8 bits, where the settings state them."""
    encoder_version: int = VERSION
    """How rows are read and models put together. A run keeps its version, as its rows and weights fit no other."""
    roles_version: int = 1
    """The rules by which a table's columns got their roles. Those of earlier rules are never decided again."""

    @property
    def outputs(self) -> int:
        """The width of the model's last layer."""
        return len(self.targets or self.classes)

    @property
    def generates(self) -> bool:
        """Whether the model writes text. Any target is then the column of responses."""
        return self.task == LANGUAGE_MODEL

    @property
    def not_a_classifier(self) -> str | None:
        """Why whatever needs one class for each row cannot serve this run, if it cannot."""
        reason = f'it serves only task = "{DEFAULT_TASK}", and this run has task = "{self.task}".'
        return None if self.task == DEFAULT_TASK else reason

    def require_classifier(self, what: str) -> None:
        if reason := self.not_a_classifier:
            raise Refused(f"{what} needs one class for each row: {reason}")

    def class_index(self, label: Label) -> int:
        self.require_classifier("naming a class")
        names = [str(known) for known in self.classes]
        if str(label) not in names:
            raise NotFound(f'no class "{label}".{suggest(str(label), names)} The classes are {listing(names)}.')
        return names.index(str(label))

    def positions(self, labels: Iterable[Label]) -> tuple[int, ...]:
        """Find those labels that are in the class list. One goes from it with the last client that had it."""
        wanted = set(map(str, labels))
        return tuple(position for position, label in enumerate(self.classes) if str(label) in wanted)
