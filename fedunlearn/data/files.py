"""Which reader opens which file."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from fedunlearn.data.npz import read_npz
from fedunlearn.data.schema import Schema
from fedunlearn.data.settings import Data
from fedunlearn.data.table import Contents, Table
from fedunlearn.errors import Refused
from fedunlearn.settings.definition import Settings

READERS: dict[str, Callable[[Path, Data], Contents]] = {".npz": read_npz}


def read(name: str | Path, data: Data) -> Contents:
    """A built-in data set by its name, or a file by its suffix."""
    if name == "digits":
        return _digits()
    path = Path(name)
    if not path.exists():
        raise Refused(f"there is no file {path}.")
    if path.suffix.lower() not in READERS:
        raise Refused(f"cannot read {path}: the formats are {', '.join(READERS)}.")
    contents = READERS[path.suffix.lower()](path, data)
    ids, counts = np.unique(contents.rows.ids, return_counts=True)
    if (counts > 1).any():
        raise Refused(f'{path}: the record id "{ids[counts.argmax()]}" names {counts.max()} rows.')
    return contents


def read_inputs(data: str | Path | ArrayLike, settings: Settings, schema: Schema) -> Table:
    """Rows to predict for: an array, or a file's test split, or else all of its rows."""
    if not isinstance(data, str | Path):
        return Table.of("the array", np.atleast_1d(data))
    contents = read(data, settings.data)
    return contents.test or contents.rows


def client_files(folder: Path) -> dict[str, Path]:
    """Each data file in the folder, under its name less the suffix. Other files are ignored."""
    files: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() in READERS and not path.name.startswith("."):
            if path.stem in files:
                raise Refused(f'{files[path.stem]} and {path} would both be client "{path.stem}".')
            files[path.stem] = path
    return files


def _digits() -> Contents:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    return Contents(Table.of("digits", images, digits.target))
