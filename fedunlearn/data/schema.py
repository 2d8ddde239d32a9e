"""What a federation agrees about its data before training. It is public, and `exclude` does not change it."""

from typing import Literal

from pydantic import BaseModel

from fedunlearn.errors import NotFound, suggest

Label = int | str
Kind = Literal["float", "pixels", "integer"]


class Schema(BaseModel, frozen=True):
    classes: tuple[Label, ...]
    shape: tuple[int, ...]
    """Of one row."""
    kind: Kind
    """`pixels` are scaled from 0..255 to 0..1; `integer` reaches the model as int64."""
    source_sha256: str = ""
    """Of a source that is split: with other contents, the same client id would mean other rows."""

    def class_index(self, label: Label) -> int:
        names = [str(known) for known in self.classes]
        if str(label) not in names:
            listing = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
            raise NotFound(f'no class "{label}".{suggest(str(label), names)} The classes are {listing}.')
        return names.index(str(label))
