"""Which reader opens which file."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from fedunlearn.data.npz import read_npz
from fedunlearn.data.table import Contents, Table, row_numbers
from fedunlearn.errors import Refused
from fedunlearn.settings.definition import Data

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
    return Contents(Table("digits", images, digits.target, row_numbers(len(images))))
