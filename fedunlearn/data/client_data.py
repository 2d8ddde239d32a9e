"""One client's data, and which of its rows each round may train on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedunlearn.core import seeding
from fedunlearn.core.omitted import Omitted
from fedunlearn.core.rows import Rows
from fedunlearn.core.schema import Schema, listing
from fedunlearn.data import agreement, encoding, labels
from fedunlearn.data.row_index import RowIndex, not_among, unknown_rows
from fedunlearn.data.row_numbers import mistaken_for_ids
from fedunlearn.errors import Refused
from fedunlearn.settings.definition import Settings
from fedunlearn.standalone.table import Contents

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
    mistaken: Callable[[Sequence[str]], str | None] = lambda ids: None
    """Says why these row numbers may have been meant as the values of a column, if they may."""

    def problem(self, ids: Sequence[str]) -> str | None:
        """Say why a request for these rows cannot be trusted to mean them, if it cannot."""
        return self.mistaken(ids) or unknown_rows(
            ids, not_among(ids, np.concatenate([self.train.keys, self.set_aside]))
        )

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
    ) -> "FileData":
        """Encode, index and split a file's rows. Whether a row is held out depends on its lasting identity alone."""
        table, test = contents.rows.first(settings.data.limit), contents.test
        rows = encoding.encode(table, schema, any_label=True) if encoded is None else encoded
        row_index, listed = RowIndex(state, table, rows, schema, omitted, stamp), rows.y.numpy() >= 0
        if not row_index.doubt:  # or else that is the thing to say
            labels.refuse_unlisted(table, ~listed & ~row_index.forgotten, schema)
        rows = replace(rows, ids=row_index.ids, keys=row_index.keys)
        share = 0 if test is not None or settings.data.test else settings.data.test_share
        held = _held_out(rows.keys, settings, share)
        set_aside = [*contents.rows.ids[len(table) :], *(test.ids if test and not test.numbered else ())]
        test = test if test is None or test.numbered else test.take(~np.isin(test.ids, omitted.rows))
        return cls(
            rows.take(listed & ~held),
            rows.take(listed & held) if test is None else encoding.encode(test, schema),
            seeding.keys_for(set_aside),
            partial(mistaken_for_ids, table.without_values(), rows.ids, settings.data),
            row_index=row_index,
            contents=Contents(contents.rows.without_values(), test and test.without_values()),
            settings=settings,
            schema=schema,
            held_out_share=share,
        )

    def problem(self, ids: Sequence[str]) -> str | None:
        if problem := self.mistaken(ids):
            return problem
        if (ambiguous := self.row_index.ambiguous(ids)).any():
            name = ids[int(ambiguous.argmax())]
            if self.row_index.numbered:
                return (
                    f"its file has no record ids, and has changed since training, so that row number {name} is "
                    "ambiguous. Put the rows back in the order that they had."
                )
            return f'the id "{name}" is now another row\'s than at training. Give the rows their first ids back.'
        return unknown_rows(ids, self.row_index.unknown(ids) & not_among(ids, self.set_aside))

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
        return numbers[~_held_out(keys, self.settings, self.held_out_share)]


def _held_out(keys: seeding.Keys, settings: Settings, share: float) -> NDArray[np.bool_]:
    return seeding.uniform(keys, settings.seed, "held out") < share
