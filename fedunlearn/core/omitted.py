"""Naming a client's rows, and what a client must leave out."""

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from fedunlearn.core import keyed_ids, seeding
from fedunlearn.core.keyed_ids import IdKind


class RowNames(BaseModel, frozen=True):
    """Rows, each named by the keyed hash of its record id or of its subject. Any other text is a record id itself."""

    rows: tuple[str, ...] = ()
    key: str = Field("", repr=False)

    def has(self, kind: IdKind) -> bool:
        return any(keyed_ids.is_hash(name, "subject") == (kind == "subject") for name in self.rows)

    def positions(self, keys: seeding.Keys, kind: IdKind) -> NDArray[np.intp]:
        """Find the name of each of these ids, which are given as `seeding.keys_for` makes them, or -1.

        >>> names = RowNames(rows=["a", *keyed_ids.hashed(["c"], "record", "00")], key="00")
        >>> names.positions(seeding.keys_for("cba"), "record").tolist()
        [1, -1, 0]
        """
        found = np.full(len(keys), -1)
        hashes = {name: place for place, name in enumerate(self.rows) if keyed_ids.is_hash(name, kind)}
        if hashes and len(keys):
            distinct, which = np.unique(keys, return_inverse=True)
            found = np.array([hashes.get(name, -1) for name in keyed_ids.of_keys(distinct, kind, self.key)])[which]
        clear = [place for place, name in enumerate(self.rows) if not keyed_ids.HASH.fullmatch(name)]
        if clear and kind == "record":
            places = dict(zip(seeding.keys_for(self.rows[place] for place in clear).tolist(), clear, strict=True))
            named = np.flatnonzero(np.isin(keys, np.array(list(places), np.uint64)))
            found[named] = [places[key] for key in keys[named].tolist()]
        return found

    def mark(self, count: int, records: seeding.Keys | None, subjects: seeding.Keys | None) -> NDArray[np.bool_]:
        """Mark the named ones among `count` rows, given the keys of whichever ids they have."""
        marked = np.zeros(count, bool)
        if records is not None:
            marked |= self.positions(records, "record") >= 0
        if subjects is not None:
            marked |= self.positions(subjects, "subject") >= 0
        return marked

    def unknown(self, keys: seeding.Keys, kind: IdKind = "record") -> NDArray[np.bool_]:
        """Mark the names that none of these ids has."""
        return ~np.isin(np.arange(len(self.rows)), self.positions(keys, kind))


class Omitted(RowNames, frozen=True):
    """The rows and classes that a client must leave out. It comes with every task, so a restart cannot lose it."""

    classes: tuple[int, ...] = ()
    """Positions in the class list."""


NOTHING = Omitted()
