"""The secret under which clients keep the hashes of their rows. Without it, their row indexes confirm no row."""

import os
import secrets
from pathlib import Path

from fedunlearn.errors import Refused
from fedunlearn.storage import disk

FILE, VARIABLE = "row-key", "FEDUNLEARN_ROW_KEY"


def location(folder: Path) -> Path:
    own = folder / FILE
    return own if own.exists() else Path(os.environ.get(VARIABLE) or own)


def create(folder: Path) -> None:
    """Make the key, unless there is one."""
    if not (path := location(folder)).exists():
        disk.write(path, secrets.token_hex(32).encode())


def read(folder: Path) -> bytes:
    path = location(folder)
    try:
        return path.read_bytes().strip()
    except OSError as error:
        raise Refused(
            f"cannot read the row key {path}: {error.strerror}. If it is kept elsewhere, name it in {VARIABLE}."
        ) from None
