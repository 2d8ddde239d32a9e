"""One client's data, and which of its rows each round may train on."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedunlearn.core import seeding
from fedunlearn.core.messages import Located
from fedunlearn.core.omitted import Omitted, RowNames
from fedunlearn.core.rows import Rows
from fedunlearn.core.schema import Schema, listing
from fedunlearn.data import agreement, encoding, labels, subjects
from fedunlearn.data.row_index import RowIndex, unknown_rows
from fedunlearn.data.row_numbers import mistaken_for_ids
from fedunlearn.data.row_record import NEVER
from fedunlearn.errors import Refused
from fedunlearn.settings.definition import Settings
from fedunlearn.standalone.table import Contents, Table

ACCEPT = 'set data.unmatched-rows = "accept"'


class Unmatched(Refused):
    """A file cannot be matched with the rows that were trained on. The message quotes nothing from it."""


@dataclass(frozen=True)
class ClientData:
    """A client's rows from a source that cannot change. Omitted rows are there too, if their labels are listed."""

    train: Rows
    held_out: Rows
    set_aside: seeding.Keys = field(default_factory=lambda: np.empty(0, np.uint64))
    """The keys of the ids of other rows that a request may name, and that nobody trains on."""
    mistaken: Callable[[RowNames], str | None] = lambda ids: None
    """Says why these row numbers may have been meant as the values of a column, if they may."""
    subjects_of: Callable[[seeding.Keys], seeding.Keys] | None = None
    """Gives the subject of each row, by its key."""
    _named: dict[RowNames, seeding.Keys] = field(default_factory=dict, init=False)

    def kept(self, rows: Rows, omitted: Omitted) -> Rows:
        """Select those of the client's `rows` that are not omitted."""
        if omitted.rows and omitted not in self._named:
            self._named.clear()
            self._named[omitted] = self.named(omitted)
        return rows.without(self._named[omitted] if omitted.rows else (), omitted.classes)

    def named(self, names: RowNames) -> seeding.Keys:
        """List the keys of the rows that have these record ids or subjects."""
        keys = self.train.keys
        return keys[names.mark(len(keys), keys, self.subjects_of and self.subjects_of(keys))]

    def has_lost(self, keys: seeding.Keys) -> bool:
        """Say whether any of these rows is no longer there."""
        return not np.isin(keys, np.append(self.train.keys, self.held_out.keys)).all()

    def locate(self, names: RowNames) -> Located:
        rows = self.named(names)
        found = _found(names, self.subjects_of(rows)) if self.subjects_of else ()
        return Located(rows=len(rows), trained_rows=len(rows), found=found)

    def problem(self, ids: RowNames) -> str | None:
        """Say why a request for these record ids cannot be trusted to mean its rows, if it cannot."""
        known = np.concatenate([self.train.keys, self.set_aside])
        return self.mistaken(ids) or unknown_rows(ids.rows, ids.unknown(known))

    def check(self, rounds: range = range(0)) -> None:
        """Refuse to go on where forgotten rows might be trained on, or where `rounds` cannot be run again."""

    def save(self, number: int | None = None) -> None:
        """Record the rows as they are now; with `number`, as those of a new round."""

    def as_of(self, rows: Rows, number: int) -> Rows:
        """Select those of `rows` that were there in round `number`."""
        return rows

    def changed(self, rows: Rows, number: int) -> int:
        """Count the rows of round `number`, which now has `rows`, that were edited or lost since first seen."""
        return 0


@dataclass(frozen=True, kw_only=True)
class FileData(ClientData):
    """A client's rows from its own file, folder or Dataset, which may change."""

    row_index: RowIndex
    contents: Contents
    """What `describe` reads. An array's values are not kept."""
    settings: Settings
    schema: Schema
    held_out_share: float
    unused: Sequence[Table] = ()
    """The rows past `data.limit`, and those of its own test split."""

    @classmethod
    def of(
        cls,
        contents: Contents,
        settings: Settings,
        schema: Schema,
        state: Path | None,
        omitted: Omitted,
        stamp: str = "",
        encoded: Rows | None = None,
    ) -> FileData:
        """Encode, index and split a file's rows. Whether a row is held out depends on its lasting identity alone."""
        table, test = contents.rows.first(settings.data.limit), contents.test
        rows = encoding.encode(table, schema, any_label=True) if encoded is None else encoded
        row_index = RowIndex(state, table, rows, schema, omitted, stamp, subjects.keys(table, settings.data))
        listed = ~encoding.unlisted(rows.y, schema)
        if not row_index.doubt:  # or else that is the thing to say
            labels.refuse_unlisted(table, ~listed & ~row_index.forgotten, schema)
        rows = replace(rows, ids=row_index.ids, keys=row_index.keys)
        share = 0 if test is not None or settings.data.test else settings.data.test_share
        held = held_out(row_index.split_keys, settings, share)
        set_aside = [*contents.rows.ids[len(table) :], *(test.ids if test and not test.numbered else ())]
        unused = [
            contents.rows.without_values().take(slice(len(table), None)),
            *([test.without_values()] if test else []),
        ]
        test = test and subjects.without(test, omitted, settings.data)
        return cls(
            rows.take(listed & ~held),
            rows.take(listed & held) if test is None else _own_test_rows(test, schema),
            seeding.keys_for(set_aside),
            partial(mistaken_for_ids, table.without_values(), rows.ids, settings.data),
            row_index=row_index,
            contents=Contents(contents.rows.without_values(), test and test.without_values()),
            settings=settings,
            schema=schema,
            held_out_share=share,
            unused=unused,
        )

    def named(self, names: RowNames) -> seeding.Keys:
        return self.row_index.named(names)

    def locate(self, names: RowNames) -> Located:
        named, keys, since, until = self.row_index.history(names)
        used = ~held_out(keys, self.settings, self.held_out_share) & (since < until)
        unused = [own for table in self.unused if (own := subjects.keys(table, self.settings.data)) is not None]
        reply: dict[str, Any] = {
            "rows": int(named.sum()) + sum(int((names.positions(own, "subject") >= 0).sum()) for own in unused),
            "trained_rows": int((trained := named & used).sum()),
            "arrivals": Counter(since[used].tolist()),
            "found": _found(names, np.concatenate([self.row_index.known("subject"), *unused])),
        }
        if trained.any():
            last = int(until[trained].max())
            reply |= {"since": int(since[trained].min()), "until": None if last == NEVER else last}
        return Located(**reply)

    def problem(self, ids: RowNames) -> str | None:
        if problem := self.mistaken(ids):
            return problem
        known = np.concatenate([self.row_index.known("record"), self.set_aside])
        places = ids.positions(known, "record")
        if (ambiguous := self.row_index.ambiguous(known[places >= 0])).any():
            name = ids.rows[places[places >= 0][ambiguous].min()]
            if self.row_index.numbered:
                return (
                    f"its file has no record ids, and has changed since training, so that row number {name} is "
                    "ambiguous. Put the rows back in the order that they had."
                )
            return f'the id "{name}" is now another row\'s than at training. Give the rows their first ids back.'
        return unknown_rows(ids.rows, ~np.isin(np.arange(len(ids.rows)), places))

    def check(self, rounds: range = range(0)) -> None:
        if self.settings.data.unmatched_rows == "accept":
            return
        if self.row_index.doubt:
            raise Unmatched(
                "its file has new or edited rows that cannot be told from rows that it must leave out. Put the file "
                f"back as it was, and change one thing at a time; or, if it holds no forgotten row, {ACCEPT}."
            )
        if rounds and len(numbers := self._missing(rounds)):
            which = f" ({listing(list(map(str, numbers[:21])))})" if self.row_index.numbered else ""
            raise Unmatched(
                f"{len(numbers)} of the rows that it trained on{which} are no longer in its file, or cannot be "
                f"recognised. Put them back, or forget them; or, to go on without them, {ACCEPT}."
            )

    def save(self, number: int | None = None) -> None:
        self.row_index.save(number)

    def as_of(self, rows: Rows, number: int) -> Rows:
        there = self.row_index.there_in(number)
        return rows if there.all() else rows.take(np.isin(rows.keys, self.row_index.keys[there]))

    def changed(self, rows: Rows, number: int) -> int:
        return int(np.isin(self.row_index.edited(), rows.keys).sum()) + len(self._missing(range(number, number + 1)))

    def shown(self) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Mark which rows of the file have a say in the schema's inputs, and which in its class list."""
        row_index, rest = self.row_index, np.ones(len(self.contents.rows) - len(self.row_index.keys), bool)
        return np.append(row_index.there_in(0) & ~row_index.omitted, rest), np.append(~row_index.forgotten, rest)

    def describe(self) -> Schema:
        """Describe the data as the client would have at the start, had it never had the rows that it leaves out."""
        (inputs, labelled), table = self.shown(), self.contents.rows
        settings = agreement.keeping_roles(self.settings, self.schema)
        return encoding.describe(table.only(inputs), settings, [table.only(labelled), self.contents.test])

    def _missing(self, rounds: range) -> NDArray[np.int64]:
        keys, numbers = self.row_index.missing(rounds.start, rounds[-1])
        return numbers[~held_out(keys, self.settings, self.held_out_share)]


def _own_test_rows(test: Table, schema: Schema) -> Rows:
    """Encode a file's test split, under keys that no training row has, though both may be numbered from 0."""
    rows = encoding.encode(test, schema)
    return replace(rows, keys=seeding.mix(rows.keys)) if test.numbered else rows


def _found(names: RowNames, subjects: seeding.Keys) -> list[int]:
    return list(map(int, np.flatnonzero(~names.unknown(subjects, "subject"))))


def held_out(keys: seeding.Keys, settings: Settings, share: float) -> NDArray[np.bool_]:
    return seeding.uniform(keys, settings.seed, "held out") < share
