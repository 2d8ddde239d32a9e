"""The file in which a client keeps what it knows of its rows: hashes and round numbers, never rows."""

import hashlib
import io
import secrets
import zipfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from numpy.typing import NDArray

from fedunlearn.core.omitted import RowNames
from fedunlearn.core.seeding import Keys
from fedunlearn.errors import Refused
from fedunlearn.storage import disk
from fedunlearn.storage.key_files import ROW_KEY

FILE = "rows.npz"
NEVER = np.iinfo(np.int64).max

Index = NDArray[np.int64]
Mask = NDArray[np.bool_]


def _no_keys() -> Keys:
    return np.empty(0, np.uint64)


def _no_rows() -> Index:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class Record:
    """Every row that a client has seen, in the order in which they were first seen. None is ever taken out."""

    keys: Keys = field(default_factory=_no_keys)
    numbers: Index = field(default_factory=_no_rows)
    """Each row's lasting row number, which is its name where the file has no record ids."""
    fingerprints: Keys = field(default_factory=_no_keys)
    first_fingerprints: Keys = field(default_factory=_no_keys)
    sketches: Keys = field(default_factory=_no_keys)
    """Zero for a row that is left out."""
    places: Index = field(default_factory=_no_rows)
    """In the file when it was last seen, or -1 for a row that had left it."""
    since: Index = field(default_factory=_no_rows)
    """The round from which it has been there: 0 for the first rows, and `NEVER` for one that no round has seen."""
    until: Index = field(default_factory=_no_rows)
    """The first round that went without it, for a row that has left the file."""
    ids: Keys = field(default_factory=_no_keys)
    """A hash of every record id that a row has had, sorted."""
    id_rows: Index = field(default_factory=_no_rows)
    subjects: Keys = field(default_factory=_no_keys)
    """A hash of every subject that a row has had, in the order in which they were seen."""
    subject_rows: Index = field(default_factory=_no_rows)
    columns: tuple[str, ...] = ()
    """Those that the fingerprints cover."""
    stamp: str = ""
    """The stamp of the file, when it last held every row that a round may need."""

    def __len__(self) -> int:
        return len(self.keys)

    def find(self, ids: Keys) -> Index:
        """Find the row that each id was first given to, or -1."""
        if not len(self.ids):
            return np.full(len(ids), -1)
        place = np.searchsorted(self.ids, ids).clip(max=len(self.ids) - 1)
        return np.where(self.ids[place] == ids, self.id_rows[place], -1)

    def with_ids(self, ids: Keys, rows: Index) -> Record:
        known, first = np.unique(np.concatenate([self.ids, ids]), return_index=True)
        return replace(self, ids=known, id_rows=np.concatenate([self.id_rows, rows])[first])

    def marked(self, names: RowNames) -> tuple[Mask, Mask]:
        """Mark the rows that one of these record ids was first given to, and those that ever had such a subject."""
        by_id, by_subject = np.zeros((2, len(self)), bool)
        by_id[self.id_rows[names.positions(self.ids, "record") >= 0]] = True
        by_subject[self.subject_rows[names.positions(self.subjects, "subject") >= 0]] = True
        return by_id, by_subject

    def subject_of_each(self, first: bool = False) -> Keys:
        """Give each row's latest subject, or its `first`, or 0 where it has had none."""
        order = slice(None, None, 1 if first else -1)
        rows, places = np.unique(self.subject_rows[order], return_index=True)
        subjects = np.zeros(len(self), np.uint64)
        subjects[rows] = self.subjects[order][places]
        return subjects

    def with_subjects(self, subjects: Keys, rows: Index) -> Record:
        new = self.subject_of_each()[rows] != subjects
        added = np.append(self.subjects, subjects[new]), np.append(self.subject_rows, rows[new])
        return replace(self, subjects=added[0], subject_rows=added[1])

    def same_as(self, other: Record) -> bool:
        return all(np.array_equal(ours, getattr(other, name)) for name, ours in vars(self).items())


class RecordFile:
    """A record on disk. All but the stamp is encrypted under the row key, which lies outside the client's folder."""

    def __init__(self, folder: Path) -> None:
        self.path, self._key_folder = folder / FILE, folder.parent.parent

    def version(self) -> tuple[int, int] | None:
        """Give a value that changes with each write, or None before the first."""
        try:
            stat = self.path.stat()
        except FileNotFoundError:
            return None
        return stat.st_ino, stat.st_mtime_ns

    def arrays(self, *names: str) -> dict[str, NDArray[Any]]:
        """Read the named arrays as they are stored, or all of them if none is named."""
        try:
            with np.load(self.path) as file:
                return {name: file[name] for name in file.files if name in names or not names}
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise Refused(f"{self.path} is damaged ({error}). Restore it from a backup.") from None

    def stamp(self) -> str:
        return str(self.arrays("stamp").get("stamp", "")) if self.version() else ""

    def decrypt(self, arrays: dict[str, NDArray[Any]]) -> Record:
        try:
            data = self._cipher().decrypt(arrays["nonce"].tobytes(), arrays["fingerprints"].tobytes(), None)
        except InvalidTag:
            key = ROW_KEY.location(self._key_folder)
            raise Refused(f"{key} is not the row key that {self.path} was written with.") from None
        with np.load(io.BytesIO(data)) as file:
            values: dict[str, Any] = dict(file)
        return Record(columns=tuple(values.pop("columns").tolist()), stamp=str(values.pop("stamp")), **values)

    def write(self, record: Record) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        ROW_KEY.create(self._key_folder)
        nonce = secrets.token_bytes(12)
        ciphertext = self._cipher().encrypt(nonce, _npz(**vars(record)), None)
        parts = {"nonce": np.frombuffer(nonce, np.uint8), "fingerprints": np.frombuffer(ciphertext, np.uint8)}
        disk.write(self.path, _npz(stamp=record.stamp, **parts))

    def _cipher(self) -> AESGCM:
        return AESGCM(hashlib.sha256(ROW_KEY.read(self._key_folder)).digest())


def _npz(**arrays: Any) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()
