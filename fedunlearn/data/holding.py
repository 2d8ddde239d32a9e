"""One client's data, and which of its rows each round may train on."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedunlearn import draws
from fedunlearn.data import encoding, labels
from fedunlearn.data.omitted import Omitted
from fedunlearn.data.register import Register, not_among, unknown_rows
from fedunlearn.data.rows import Rows
from fedunlearn.data.schema import Schema, listing
from fedunlearn.data.table import Contents, Table
from fedunlearn.errors import Refused
from fedunlearn.settings.definition import Settings, comma_list

ACCEPT = 'set data.unmatched-rows = "accept"'


class Unmatched(Refused):
    """A file cannot be matched with the rows that were trained on. The message quotes nothing from it."""


@dataclass(frozen=True)
class Holding:
    """Of a source that cannot change. It has the omitted rows too, where their labels are in the class list."""

    train: Rows
    held_out: Rows
    set_aside: draws.Keys = field(default_factory=lambda: np.empty(0, np.uint64))
    """Of the ids of other rows that a request may name, and that nobody trains on."""

    def problem(self, ids: Sequence[str]) -> str | None:
        """Why a request for these rows cannot be trusted to mean them, if it cannot."""
        return unknown_rows(ids, not_among(ids, np.concatenate([self.train.keys, self.set_aside])))

    def check(self, rounds: range = range(0)) -> None:
        """Refuse to go on where forgotten rows might be trained on, or where `rounds` cannot be run again."""

    def save(self, number: int | None = None) -> None:
        """Record the rows as they are now; with `number`, as those of a new round."""

    def as_of(self, rows: Rows, number: int) -> Rows:
        """Those of `rows` that were there in round `number`."""
        return rows

    def changed(self, rows: Rows, number: int) -> int:
        """How many rows of round `number`, which now has `rows`, have been edited or lost since first seen."""
        return 0


@dataclass(frozen=True, kw_only=True)
class FileHolding(Holding):
    """Of a client's own file, folder or Dataset, which may change."""

    register: Register
    contents: Contents
    """For describing. An array's values are not kept."""
    settings: Settings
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
    ) -> "FileHolding":
        """Whether a row is held out depends on its lasting identity alone."""
        table, test = contents.rows.first(settings.data.limit), contents.test
        rows = encoding.encode(table, schema, any_label=True) if encoded is None else encoded
        register, listed = Register(state, table, rows, schema, omitted, stamp), rows.y.numpy() >= 0
        if not register.doubt:  # or else that is the thing to say
            labels.refuse_unlisted(table, ~listed & ~register.forgotten, schema)
        rows = replace(rows, ids=register.ids, keys=register.keys)
        share = 0 if test is not None or settings.data.test else settings.data.test_share
        held = _held_out(rows.keys, settings, share)
        set_aside = [*contents.rows.ids[len(table) :], *(test.ids if test and not test.numbered else ())]
        test = test if test is None or test.numbered else test.take(~np.isin(test.ids, omitted.rows))
        return cls(
            rows.take(listed & ~held),
            rows.take(listed & held) if test is None else encoding.encode(test, schema),
            draws.keys_for(set_aside),
            register=register,
            contents=Contents(contents.rows.without_values(), test and test.without_values()),
            settings=settings,
            held_out_share=share,
        )

    def problem(self, ids: Sequence[str]) -> str | None:
        if (ambiguous := self.register.ambiguous(ids)).any():
            name = ids[int(ambiguous.argmax())]
            if self.register.numbered:
                return (
                    f"its file has no record ids, and has changed since training, so that row number {name} is "
                    "ambiguous. Put the rows back in the order that they had."
                )
            return f'the id "{name}" is now another row\'s than at training. Give the rows their first ids back.'
        return unknown_rows(ids, self.register.unknown(ids) & not_among(ids, self.set_aside))

    def check(self, rounds: range = range(0)) -> None:
        if self.settings.data.unmatched_rows == "accept":
            return
        if self.register.doubt:
            raise Unmatched(
                "its file has new or edited rows that cannot be told from rows that it must leave out. Put the file "
                f"back as it was, and change one thing at a time; or, if it holds no forgotten row, {ACCEPT}."
            )
        if rounds and len(numbers := self._missing(rounds)):
            which = f" ({listing(list(map(str, numbers[:21])))})" if self.register.numbered else ""
            raise Unmatched(
                f"{len(numbers)} of the rows that it trained on{which} are no longer in its file, or cannot be "
                f"recognised. Put them back, or forget them; or, to go on without them, {ACCEPT}."
            )

    def save(self, number: int | None = None) -> None:
        self.register.save(number)

    def as_of(self, rows: Rows, number: int) -> Rows:
        there = self.register.there_in(number)
        return rows if there.all() else rows.take(np.isin(rows.keys, self.register.keys[there]))

    def changed(self, rows: Rows, number: int) -> int:
        return int(np.isin(self.register.edited(), rows.keys).sum()) + len(self._missing(range(number, number + 1)))

    def shown(self) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Which rows of the file have a say in the schema's inputs, and which in its class list."""
        register, rest = self.register, np.ones(len(self.contents.rows) - len(self.register.keys), bool)
        return np.append(register.there_in(0) & ~register.omitted, rest), np.append(~register.forgotten, rest)

    def describe(self) -> Schema:
        """What it would have told the server at the start, had it never had the rows that it leaves out."""
        (inputs, labelled), table = self.shown(), self.contents.rows
        return encoding.describe(table.only(inputs), self.settings, [table.only(labelled), self.contents.test])

    def _missing(self, rounds: range) -> NDArray[np.int64]:
        keys, numbers = self.register.missing(rounds.start, rounds[-1])
        return numbers[~_held_out(keys, self.settings, self.held_out_share)]


def describe_at_start(table: Table, test: Table | None, settings: Settings, ids: Sequence[str]) -> Schema:
    """A party's description, without the rows and classes that the `exclude` settings name."""
    labelled = table.only(~np.isin(table.ids, ids)) if ids else table
    test = test.only(~np.isin(test.ids, ids)) if ids and test and not test.numbered else test
    excluded = comma_list(settings.exclude_classes)
    return encoding.describe(labelled.only(~labels.among(labelled, excluded)), settings, [labelled, test])


def _held_out(keys: draws.Keys, settings: Settings, share: float) -> NDArray[np.bool_]:
    return draws.uniform(keys, settings.seed, "held out") < share
