"""A client's own record of the rows that it has trained on, for a file that may change between rounds."""

import hashlib
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedunlearn import draws
from fedunlearn.data.rows import Rows
from fedunlearn.ledger import disk

FILE = "rows.npz"


@dataclass(frozen=True)
class Register:
    """It holds hashes and round numbers, never rows."""

    folder: Path
    as_read: Rows
    numbered: bool
    """Whether the file has no record ids, so that its rows are named by position."""
    paths: NDArray[np.str_] | None = None
    """Of images, which go by their name or by their path, according to whether they have a namesake."""

    @cached_property
    def rows(self) -> Rows:
        """The file's rows under lasting ids: a numbered row keeps its first position, wherever it moves,
        and an image keeps the id that it first had."""
        known = self._read()["fingerprints"].tolist()
        if self.paths is not None and known:
            ids = self.as_read.ids
            for form in (self.paths, np.array([path.rpartition("/")[2] for path in self.paths], str)):
                ids = np.where(np.isin(self._named(form), np.array(known, np.uint64)), form, ids)
            return replace(self.as_read, ids=ids)
        if not self.numbered or not known:
            return self.as_read
        positions = {fingerprint: position for position, fingerprint in enumerate(known)}
        numbers = [positions.setdefault(fingerprint, len(positions)) for fingerprint in self._fingerprints.tolist()]
        return replace(self.as_read, ids=np.array(numbers).astype(str))

    def remember(self, number: int) -> None:
        """Note that the rows which are new take part from round `number`."""
        record = self._read()
        new = ~np.isin(self.rows.keys, record["keys"])
        moved = bool(record["moved"]) or self._moved(record)
        if new.any() or moved != record["moved"]:
            added = {"keys": self.rows.keys[new], "since": np.full(new.sum(), number)}
            added |= {"fingerprints": self._fingerprints[new]} if self.numbered else {}
            added |= {"fingerprints": self._named(self.rows.ids)[new]} if self.paths is not None else {}
            record |= {name: np.concatenate([record[name], values]) for name, values in added.items()}
            buffer = io.BytesIO()
            np.savez(buffer, allow_pickle=False, **record | {"moved": np.array(moved)})
            self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            disk.write(self.folder / FILE, buffer.getvalue())

    def as_of(self, rows: Rows, number: int) -> Rows:
        """Those of `rows` that were there in round `number`."""
        record = self._read()
        return rows.take(np.isin(rows.keys, record["keys"][record["since"] <= number])) if len(record["keys"]) else rows

    def problem(self, ids: Sequence[str]) -> str | None:
        """Why these ids might not mean the rows that the asker has in mind. Rows since deleted still count."""
        record = self._read()
        if self.numbered and (record["moved"] or self._moved(record)):
            return "its file has no record ids, and has changed since training, so a row number is ambiguous."
        return unknown_rows(ids, np.concatenate([record["keys"], self.rows.keys]))

    def _moved(self, record: dict[str, NDArray[Any]]) -> bool:
        """Whether the file has changed by more than rows added at its end."""
        known = record["fingerprints"]
        return self.numbered and not np.array_equal(known, self._fingerprints[: len(known)])

    @cached_property
    def _fingerprints(self) -> draws.Keys:
        """Of each row's contents, and of how many equal rows came before it."""
        seen: Counter[str] = Counter()
        names = []
        for x, y in zip(self.as_read.x.numpy(), self.as_read.y.tolist(), strict=True):
            contents = f"{hashlib.sha256(x.tobytes()).hexdigest()} {y}"
            seen[contents] += 1
            names.append(f"{contents} {seen[contents]}")
        return draws.keys_for(names)

    def _named(self, ids: NDArray[np.str_]) -> draws.Keys:
        """A hash of each image's path with one of its possible ids."""
        assert self.paths is not None
        return draws.keys_for(f"{path}\0{name}" for path, name in zip(self.paths, ids, strict=True))

    def _read(self) -> dict[str, NDArray[Any]]:
        if not (self.folder / FILE).exists():
            none = np.empty(0, np.uint64)
            return {"keys": none, "fingerprints": none, "since": np.empty(0, np.int64), "moved": np.array(False)}
        with np.load(self.folder / FILE) as file:
            return dict(file)


def unknown_rows(ids: Sequence[str], known: draws.Keys) -> str | None:
    unknown = np.flatnonzero(~np.isin(draws.keys_for(ids), known))
    more = f", nor {len(unknown) - 1} more of those named" if len(unknown) > 1 else ""
    return f'it has no row "{ids[unknown[0]]}"{more}.' if len(unknown) else None
