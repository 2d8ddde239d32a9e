"""A client's rows under lasting identities, for a file that may be edited, sorted, cut or added to."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedunlearn.core import seeding
from fedunlearn.core.omitted import Omitted
from fedunlearn.core.rows import Rows
from fedunlearn.core.schema import Schema
from fedunlearn.data import digests, matching, row_record_format_1
from fedunlearn.data.row_record import NEVER, Index, Mask, Record, RecordFile
from fedunlearn.standalone.table import Table


class RowIndex:
    """Matches a client's file with its record, which it writes only when told to. Masks are over the file's rows."""

    def __init__(
        self, folder: Path | None, table: Table, rows: Rows, schema: Schema, omitted: Omitted, stamp: str
    ) -> None:
        """Match a table's rows.

        `folder` is the client's own, if any; `stamp` is the file's, from before it was read.
        """
        self._file, self._stamp = RecordFile(folder) if folder else None, stamp
        self.numbered, self._ids, self._id_keys = table.numbered, table.ids, rows.keys
        self._omitted_ids, self._omitted_keys = omitted.rows, seeding.keys_for(omitted.rows)
        self._of_erased_class = np.isin(rows.y.numpy(), omitted.classes)
        self._erased_tags = digests.label_tags(schema.classes[position] for position in omitted.classes)
        self._version = self._file.version() if self._file else None
        arrays, columns = self._file.arrays() if self._file and self._version else {}, [c.name for c in schema.columns]
        x = None if schema.processor else rows.x
        if self._file and arrays and row_record_format_1.MARK not in arrays:
            record = self._saved = self._file.decrypt(arrays)
            self._digests = digests.Digests.of(table, x, record.columns)
        else:
            self._saved, self._digests = Record(), digests.Digests.of(table, x, columns)
            record = Record(columns=tuple(columns))
            if arrays:
                record = row_record_format_1.upgrade(arrays, table, rows, self._digests, columns)
        self._record: Record
        self._match(record)

    @property
    def ids(self) -> NDArray[np.str_]:
        """Each row's record id. A numbered row keeps its first number, and an omitted row the id that omits it."""
        if self.numbered:
            return self._record.numbers[self._rows].astype(str)
        if not self._omitted_ids:
            return self._ids
        named = dict(zip(self._record.find(self._omitted_keys).tolist(), self._omitted_ids, strict=True))
        reused = set(self._omitted_ids)  # by another row, after the file was renumbered
        pairs = zip(self._rows.tolist(), self._ids.tolist(), strict=True)
        return np.array([named.get(row) or (f"{name} (new)" if name in reused else name) for row, name in pairs], str)

    def there_in(self, number: int) -> Mask:
        """Mark the rows that were there in round `number`; for 0, those that the client began with."""
        return self._record.since[self._rows] <= number

    def edited(self) -> seeding.Keys:
        """List the keys of the rows that no longer say what they first said."""
        record = self._record
        return np.asarray(record.keys[(record.fingerprints != record.first_fingerprints) & ~self._omitted])

    def missing(self, first: int, last: int) -> tuple[seeding.Keys, Index]:
        """List the keys and numbers of the rows that any of these rounds had, and that the file has lost."""
        record = self._record
        lost = (record.places < 0) & ~self._omitted & (record.since <= last) & (first < record.until)
        return record.keys[lost], record.numbers[lost]

    def unknown(self, ids: Sequence[str]) -> Mask:
        """Mark which of these ids no row has ever had."""
        return self._record.find(seeding.keys_for(ids)) < 0

    def ambiguous(self, ids: Sequence[str]) -> Mask:
        """Mark which of these ids could mean another row now than at first.

        Rows that are left out may have been deleted: a row's number is still the one that it had with them.
        """
        keys = seeding.keys_for(ids)
        rows, places = self._record.find(keys), self._record.places
        if not self.numbered:
            now = Record().with_ids(self._id_keys, self._rows).find(keys)
            return np.asarray((now >= 0) & (now != rows))
        gone = places < 0
        deleted = gone & (self._omitted | np.isin(np.arange(len(gone)), rows))
        kept_before: Index = np.cumsum(~deleted) - ~deleted
        highest_before = np.maximum.accumulate(np.concatenate([[-1], places[:-1]]))
        in_place = np.where(gone, highest_before == kept_before - 1, places == kept_before)
        return np.asarray((rows >= 0) & ~in_place[rows])

    def save(self, number: int | None = None) -> None:
        """Write the file's present state. With `number`, that is what a new round of that number trains on."""
        if not self._file:
            return
        if self._file.version() not in (None, self._version):  # another worker has had this client since
            self._version, self._saved = self._file.version(), self._file.decrypt(self._file.arrays())
            self._match(self._saved)
        record, here = self._record, self._record.places >= 0
        if number and ((record.since[here] > number).any() or (record.until[~here] > number).any()):
            since, until = np.minimum(record.since, number), np.minimum(record.until, number)
            record = replace(record, since=np.where(here, since, record.since), until=np.where(here, NEVER, until))
        if record is not self._saved and not record.same_as(self._saved):
            self._file.write(record)
            self._version = self._file.version()
        self._record = self._saved = record

    @property
    def fingerprints(self) -> seeding.Keys:
        """A hash of the contents of each row of the file."""
        return self._digests.whole

    def arriving_in(self, number: int) -> "RowIndex":
        """Copy the index of a client that joins in round `number`. Like any added rows, its own were in none before."""
        late = copy.copy(self)
        late._record = replace(self._record, since=np.full(len(self._record), number))
        return late

    def moved_to(self, folder: Path) -> "RowIndex":
        """Copy an index that was made before there was a run, so that it saves to the client's new folder."""
        moved = copy.copy(self)
        moved._file = RecordFile(folder)
        return moved

    def _match(self, record: Record) -> None:
        by_id = None if self.numbered else record.find(self._id_keys)
        found = matching.match(record, self._digests, by_id, *self._left_out(record))
        self.doubt, self._rows = found.doubt, found.rows.copy()
        new = np.flatnonzero(found.rows < 0)
        self._rows[new] = len(record) + np.arange(len(new))
        record = self._as_found(self._with_rows(record, new))
        forgotten, self._omitted = self._left_out(record)
        self.keys, self.forgotten = record.keys[self._rows], forgotten[self._rows]
        self._omitted[self._rows] = self.omitted = self.forgotten | self._of_erased_class
        whole = not self.doubt and not ((record.places < 0) & ~self._omitted).any()
        sketches = np.where(self._omitted, np.uint64(0), record.sketches)
        self._record = replace(record, sketches=sketches, stamp=self._stamp if whole else "")

    def _left_out(self, record: Record) -> tuple[Mask, Mask]:
        """Mark the recorded rows that requests name; and those with the rows of erased classes."""
        forgotten = np.isin(np.arange(len(record)), record.find(self._omitted_keys))
        of_class = np.isin(record.sketches >> digests.LABEL_SHIFT, self._erased_tags) | (record.sketches == 0)
        return forgotten, forgotten | (of_class & bool(len(self._erased_tags)))

    def _with_rows(self, record: Record, new: NDArray[np.intp]) -> Record:
        """Add new rows. A numbered row's key is from its place among the client's own, which no other can change."""
        order = len(record) + np.arange(len(new))
        numbers, keys = order, self._id_keys[new]
        if self.numbered:
            unused = record.numbers.max(initial=-1) + 1 + np.arange(len(new))
            numbers = np.maximum(self._ids[new].astype(np.int64), unused)
            keys = seeding.keys_for(map(str, order.tolist()))
            record = record.with_ids(seeding.keys_for(map(str, numbers.tolist())), order)
        else:
            keys = np.where(np.isin(keys, record.keys), seeding.mix(keys + order.astype(np.uint64)), keys)
            record = record.with_ids(self._id_keys, self._rows)
        whole, never = self._digests.whole[new], np.full(len(new), NEVER)
        added: dict[str, Any] = {"keys": keys, "numbers": numbers, "fingerprints": whole, "first_fingerprints": whole}
        added |= {"sketches": whole, "places": new, "until": never, "since": never if len(record) else 0 * new}
        added = {name: np.concatenate([getattr(record, name), more]) for name, more in added.items()}
        return replace(record, **added)

    def _as_found(self, record: Record) -> Record:
        rows, places = self._rows, np.full(len(record), -1)
        fingerprints, sketches, until = record.fingerprints.copy(), record.sketches.copy(), record.until.copy()
        fingerprints[rows], sketches[rows], until[rows] = self._digests.whole, self._digests.sketches, NEVER
        places[rows] = np.arange(len(rows))
        return replace(record, fingerprints=fingerprints, sketches=sketches, places=places, until=until)


def unknown_rows(ids: Sequence[str], unknown: Mask) -> str | None:
    more = f", nor {unknown.sum() - 1} more of those named" if unknown.sum() > 1 else ""
    return f'it has no row "{ids[int(unknown.argmax())]}"{more}.' if unknown.any() else None


def not_among(ids: Sequence[str], known: seeding.Keys) -> Mask:
    return ~np.isin(seeding.keys_for(ids), known)
