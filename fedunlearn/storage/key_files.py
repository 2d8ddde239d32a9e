"""The secrets under which rows and ids are hashed. Each lies in its folder, or where the environment says."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from fedunlearn.core import keyed_ids
from fedunlearn.errors import Refused
from fedunlearn.storage import disk
from fedunlearn.storage.database import Database


@dataclass(frozen=True)
class KeyFile:
    name: str
    variable: str

    def location(self, folder: Path) -> Path:
        own = folder / self.name
        return own if own.exists() else Path(os.environ.get(self.variable) or own)

    def create(self, folder: Path, key: str | None = None) -> None:
        """Make the key, unless there is one."""
        if not (path := self.location(folder)).exists():
            disk.write(path, (key or keyed_ids.new_key()).encode())

    def read(self, folder: Path) -> bytes:
        return self.read_from(self.location(folder))

    def read_from(self, path: Path) -> bytes:
        try:
            return path.read_bytes().strip()
        except OSError as error:
            what, cure = self.name.replace("-", " "), f"If it is kept elsewhere, name it in {self.variable}."
            raise Refused(f"cannot read the {what} {path}: {error.strerror}. {cure}") from None


ROW_KEY = KeyFile("row-key", "FEDUNLEARN_ROW_KEY")
"""Clients keep the hashes of their rows under it. Without it, their row indexes confirm no row."""
ID_KEY = KeyFile("id-key", "FEDUNLEARN_ID_KEY")
"""Record ids and subjects' ids are hashed under it. Without it, no receipt can be tied to a person."""


def read_id_key(path: Path) -> str:
    if not re.fullmatch(rb"[0-9a-f]{64}", key := ID_KEY.read_from(path)):
        raise Refused(f"{path} is not an id key, which is 64 hexadecimal digits in lower case.")
    return key.decode()


def fingerprint(id_key: str) -> str:
    return hashlib.sha256(id_key.encode()).hexdigest()


class IdKey:
    """A run's id key. The ledger has its hash, since under any other key the forgotten would be trained on again."""

    def __init__(self, folder: Path, database: Database) -> None:
        self._folder, self._database, self._unsaved = folder, database, keyed_ids.new_key()

    def __call__(self) -> str:
        """Read the key. An older run has none until it is saved, and gets one that nothing is stored under yet."""
        path, known = ID_KEY.location(self._folder), self._database.fact(ID_KEY.name)
        key = read_id_key(path) if known or path.exists() else self._unsaved
        if known and fingerprint(key) != known:
            raise Refused(f"{path} is not the id key of {self._folder}.")
        return key

    def save(self) -> None:
        """Fix the key for good. It must be called in a transaction."""
        if not self._database.fact(ID_KEY.name):
            ID_KEY.create(self._folder, self._unsaved)
            self._database.set_fact(ID_KEY.name, fingerprint(self()))
