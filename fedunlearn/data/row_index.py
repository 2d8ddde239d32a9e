"""A client's rows under lasting identities, for a file that may be edited, sorted, cut or added to."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedunlearn.core import seeding
from fedunlearn.core.keyed_ids import IdKind
from fedunlearn.core.omitted import Omitted, RowNames
from fedunlearn.core.rows import Rows
from fedunlearn.core.schema import Schema
from fedunlearn.data import digests, matching, row_record_format_1
from fedunlearn.data.row_record import NEVER, Index, Mask, Record, RecordFile
from fedunlearn.standalone.table import Table


class RowIndex:
    """Matches a client's file with its record, which it writes only when told to. Masks are over the file's rows."""

    def __init__(
        self,
        folder: Path | None,
        table: Table,
        rows: Rows,
        schema: Schema,
        omitted: Omitted,
        stamp: str,
        subjects: seeding.Keys | None,
    ) -> None:
        """Match a table's rows.

        `folder` is the client's own, if any; `stamp` is the file's, from before it was read.
        """
        self._file, self._stamp = RecordFile(folder) if folder else None, stamp
        self.numbered, self._ids, self._id_keys = table.numbered, table.ids, rows.keys
        self._omitted_names, self._subjects = omitted, subjects
        self._named: tuple[object, Mask, Mask] | None = None
        self._of_erased_class = rows.of_classes(omitted.classes)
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
        """Each row's record id. A numbered row keeps its first number."""
        return self._record.numbers[self._rows].astype(str) if self.numbered else self._ids

    @property
    def split_keys(self) -> seeding.Keys:
        """What decides whether each row is held out."""
        return self._split_keys()[self._rows]

    def named(self, names: RowNames) -> seeding.Keys:
        """List the keys of the rows that have ever had one of these record ids or subjects."""
        return self._record.keys[np.logical_or(*self._marked(self._record, names))]

    def history(self, names: RowNames) -> tuple[Mask, seeding.Keys, Index, Index]:
        """Say of every recorded row whether it is named, its split key, its first round, and the first without it."""
        record = self._record
        return np.logical_or(*self._marked(record, names)), self._split_keys(), record.since, record.until

    def known(self, kind: IdKind) -> seeding.Keys:
        """List the record ids, or the subjects, that any row has ever had."""
        return self._record.ids if kind == "record" else self._record.subjects

    def there_in(self, number: int) -> Mask:
        """Mark the rows that were there in round `number`; for 0, those that the client began with."""
        return self._record.since[self._rows] <= number

    def edited(self) -> seeding.Keys:
        """List the keys of the rows that no longer say what they first said."""
        record = self._record
        return np.asarray(record.keys[(record.fingerprints != record.first_fingerprints) & ~self._omitted])

    def missing(self, first: int, last: int) -> tuple[seeding.Keys, Index]:
        """List the split keys and numbers of the rows that any of these rounds had, and that the file has lost."""
        record = self._record
        lost = (record.places < 0) & ~self._omitted & (record.since <= last) & (first < record.until)
        return self._split_keys()[lost], record.numbers[lost]

    def ambiguous(self, keys: seeding.Keys) -> Mask:
        """Mark which of these ids could mean another row now than at first.

        Rows that are left out may have been deleted: a row's number is still the one that it had with them.
        """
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

    def arriving_in(self, number: int) -> RowIndex:
        """Copy the index of a client that joins in round `number`. Like any added rows, its own were in none before."""
        late = copy.copy(self)
        late._record = replace(self._record, since=np.full(len(self._record), number))
        return late

    def moved_to(self, folder: Path) -> RowIndex:
        """Copy an index that was made before there was a run, so that it saves to the client's new folder."""
        moved = copy.copy(self)
        moved._file = RecordFile(folder)
        return moved

    def _match(self, record: Record) -> None:
        by_id = None if self.numbered else record.find(self._id_keys)
        subjects = None
        if self._subjects is not None:
            by_subject = self._marked(record, self._omitted_names)[1]
            subjects = matching.Subjects(self._subjects, record.subject_of_each(), by_subject)
        found = matching.match(record, self._digests, by_id, *self._left_out(record), subjects)
        self.doubt, self._rows = found.doubt, found.rows.copy()
        new = np.flatnonzero(found.rows < 0)
        self._rows[new] = len(record) + np.arange(len(new))
        record = self._as_found(self._with_rows(record, new))
        if self._subjects is not None:
            record = record.with_subjects(self._subjects, self._rows)
        forgotten, self._omitted = self._left_out(record)
        self.keys, self.forgotten = record.keys[self._rows], forgotten[self._rows]
        self._omitted[self._rows] = self.omitted = self.forgotten | self._of_erased_class
        whole = not self.doubt and not ((record.places < 0) & ~self._omitted).any()
        sketches = np.where(self._omitted, np.uint64(0), record.sketches)
        self._record = replace(record, sketches=sketches, stamp=self._stamp if whole else "")

    def _left_out(self, record: Record) -> tuple[Mask, Mask]:
        """Mark the recorded rows that requests name; and those with the rows of erased classes."""
        forgotten = np.logical_or(*self._marked(record, self._omitted_names))
        of_class = np.isin(record.sketches >> digests.LABEL_SHIFT, self._erased_tags) | (record.sketches == 0)
        return forgotten, forgotten | (of_class & bool(len(self._erased_tags)))

    def _marked(self, record: Record, names: RowNames) -> tuple[Mask, Mask]:
        """Mark the rows that are named by id, and by subject. A record only grows, so its sizes tell a change."""
        state = names, len(record), len(record.ids), len(record.subjects)
        if self._named is None or self._named[0] != state:
            self._named = state, *record.marked(names)
        return self._named[1:]

    def _split_keys(self) -> seeding.Keys:
        """Give each recorded row's first subject, so that a person is held out whole and at every client alike."""
        return self._record.keys if self._subjects is None else self._record.subject_of_each(first=True)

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
