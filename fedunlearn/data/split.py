"""Sources in which one data set holds every client's rows, split at random or by a column that names owners."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedunlearn.core import seeding
from fedunlearn.core.lazy import read_through
from fedunlearn.core.omitted import NOTHING, Omitted, RowNames
from fedunlearn.core.rows import Rows
from fedunlearn.core.schema import Schema
from fedunlearn.data import agreement, encoding, files, labels, overview, partition, subjects
from fedunlearn.data.client_data import ClientData, FileData
from fedunlearn.data.partition import Positions
from fedunlearn.data.row_numbers import mistaken_for_ids
from fedunlearn.data.source import (
    Excluded,
    State,
    Survey,
    nothing_excluded,
    reference_schema,
    test_file,
    with_row_indexes,
)
from fedunlearn.data.targets import targets_of
from fedunlearn.errors import Refused
from fedunlearn.settings.definition import Settings
from fedunlearn.standalone import images
from fedunlearn.standalone.table import Columns, Contents, Table

SURVEYED_AT_ONCE = 2048


@dataclass(frozen=True)
class Partition:
    test: Positions
    transfer: Positions
    clients: dict[str, Positions]


class RandomSplit:
    """A source that must not change. Test rows are set aside, and the rest is split among clients "0", "1", ..."""

    def __init__(self, settings: Settings, home: Path | None) -> None:
        self._stamp, contents = files.stamp(settings.data.source), files.read(settings.data.source, settings.data)
        self._settings, self._whole = settings, contents.rows.first(settings.data.limit)
        self._unused_ids = contents.rows.ids[len(self._whole) :]
        self._given_test = files.matching_test(contents.rows, test_file(settings, home)) or contents.test
        self._encoded: tuple[Schema, Rows] | None = None

    def survey(self, excluded: Excluded = nothing_excluded) -> Survey:
        parts = self._partition
        servers = self._whole.take(np.append(parts.test, parts.transfer))
        survey, kept = self._surveyed(parts.clients, servers, excluded)
        schema = survey.schema.model_copy(update={"source_sha256": self._sha256})
        if (test := self.test(schema)) and self._given_test:
            read_through(test.x)
        for start in range(0, len(kept), SURVEYED_AT_ONCE):
            read_through(self._listed(kept[start : start + SURVEYED_AT_ONCE], schema).x)
        return replace(survey, schema=schema)

    def client_data(
        self, client: str, schema: Schema, state: Path | None = None, omitted: Omitted = NOTHING
    ) -> ClientData:
        self._require_unchanged(schema)
        own = self._partition.clients[client]
        rows, set_aside = self._rows(own, schema), self._set_aside
        if (unlisted := encoding.unlisted(rows.y, schema)).any():
            table = self._whole.take(own)
            labels.refuse_unlisted(table, unlisted & ~subjects.named(table, omitted, self._settings.data), schema)
            rows, set_aside = rows.take(~unlisted), np.append(set_aside, rows.keys[unlisted])
        mistaken = partial(mistaken_for_ids, self._whole.without_values(), self._whole.ids, self._settings.data)
        return ClientData(rows, rows.take(np.arange(0)), set_aside, mistaken, self._subjects_of)

    def owners(self, schema: Schema) -> Iterable[str]:
        return ()

    def stamp(self, client: str) -> str:
        return ""

    def describe_whole(self, schema: Schema, omitted: Mapping[str, Omitted], state: State) -> Schema:
        self._require_unchanged(schema)
        labelled = self._kept(self._partition.clients, omitted)
        erased = {position for own in omitted.values() for position in own.classes}
        inputs = labelled & ~labels.among(self._whole, [str(schema.classes[position]) for position in erased])
        return self._describe(inputs, labelled, agreement.keeping_roles(self._settings, schema))

    def test(self, schema: Schema) -> Rows | None:
        if self._given_test:
            return encoding.encode(self._given_test, schema)
        self._require_unchanged(schema)
        return self._listed(self._partition.test, schema) or None

    def transfer(self, schema: Schema) -> Table | None:
        self._require_unchanged(schema)
        return self._whole.take(self._partition.transfer) or None

    @cached_property
    def _partition(self) -> Partition:
        settings, data, pool = self._settings, self._settings.data, np.arange(len(self._whole))
        rng, transfer = seeding.generator(settings.seed, "split"), pool[:0]
        test, pool = self._divide(pool, data.test_share, rng) if not self._given_test else (pool[:0], pool)
        if settings.transfer_share and not data.owner_column:
            transfer, pool = self._divide(pool, settings.transfer_share, rng)
        return Partition(test, transfer, partition.assign_rows(self._whole, pool, settings, rng))

    def _divide(self, rows: Positions, share: float, rng: np.random.Generator) -> tuple[Positions, Positions]:
        """Set a share of the rows aside; or, where they have subjects, a share of the people."""
        people = (
            np.arange(len(rows)) if self._subjects is None else np.unique(self._subjects[rows], return_inverse=True)[1]
        )
        count = int(people.max(initial=-1)) + 1
        aside = (rng.permutation(count) < round(share * count))[people]
        return rows[aside], rows[~aside]

    @cached_property
    def _subjects(self) -> seeding.Keys | None:
        return subjects.keys(self._whole, self._settings.data)

    @cached_property
    def _subjects_of(self) -> Callable[[seeding.Keys], seeding.Keys] | None:
        if self._subjects is None:
            return None
        order = (keys := seeding.keys_for(self._whole.ids.tolist())).argsort()
        keys, people = keys[order], self._subjects[order]
        return lambda rows: people[np.searchsorted(keys, rows)]

    @cached_property
    def _set_aside(self) -> seeding.Keys:
        return seeding.keys_for([*self._whole.ids[self._partition.test], *self._unused_ids])

    @cached_property
    def _sha256(self) -> str:
        digest = hashlib.sha256()
        for chunk in self._whole.chunks():
            digest.update(chunk)
        return digest.hexdigest()

    def _require_unchanged(self, schema: Schema) -> None:
        if schema.source_sha256 != self._sha256:
            raise Refused(
                f"{self._whole.origin} has changed since training, so it would be split differently. "
                "Put the original file back."
            )

    def _surveyed(
        self, parts: Mapping[str, Positions], servers: Table | None, excluded: Excluded
    ) -> tuple[Survey, Positions]:
        """Survey the source, and list the rows that are not excluded. `servers` are the rows of no client."""
        settings = self._settings
        staying = [client for client in parts if client not in settings.exclude] or list(parts)
        kept = self._kept(parts, {client: excluded(client) for client in staying})
        encoding.refuse_doubts([self._whole.without_values().only(kept), self._given_test], settings)
        schema, empty = reference_schema(settings), [client for client, rows in parts.items() if not len(rows)]
        if schema:
            uses = overview.uses(self._whole, schema.columns, settings)
            return Survey(schema, list(parts), empty, schema.classes, uses=uses), np.flatnonzero(kept)
        images.refuse_dim(self._whole, settings.data)
        all_classes = encoding.classes_of([self._whole, self._given_test], settings)
        described = self._describe(kept & ~labels.among(self._whole, settings.exclude_classes), kept, settings)
        schema = encoding.agree([(self._whole.origin, described)], settings, (), all_classes)
        targets = targets_of(settings.task_name)
        test_classes = labels.class_list(v for t in (servers, self._given_test) if t for v in targets.labels(t))
        uses = overview.uses(self._whole, described.columns, settings)
        return Survey(schema, list(parts), empty, all_classes, test_classes, uses=uses), np.flatnonzero(kept)

    def _kept(self, parts: Mapping[str, Positions], omitted: Mapping[str, RowNames]) -> NDArray[np.bool_]:
        """Mark the server's rows, and those of the clients in `omitted` but for the rows that it names."""
        kept, whole, data = np.ones(len(self._whole), bool), self._whole.without_values(), self._settings.data
        for client, rows in parts.items():
            if client not in omitted:
                kept[rows] = False
            elif omitted[client].has("record"):
                kept[rows] = ~subjects.named(whole.take(rows), omitted[client], data)
        anyones = next(iter(omitted.values()), NOTHING)  # people are left out everywhere, the server's rows included
        return kept & ~subjects.named(whole, anyones, data, by_record=False)

    def _describe(self, inputs: NDArray[np.bool_], labelled: NDArray[np.bool_], settings: Settings) -> Schema:
        whole = self._whole.without_values()
        return encoding.describe(whole.only(inputs), settings, [whole.only(labelled), self._given_test])

    def _listed(self, rows: Positions, schema: Schema) -> Rows:
        encoded = self._rows(rows, schema)
        if (unlisted := encoding.unlisted(encoded.y, schema)).any():
            labels.refuse_unlisted(self._whole.take(rows), unlisted, schema)
        return encoded

    def _rows(self, rows: Positions, schema: Schema) -> Rows:
        """Encode these rows. A label that is not in the class list is marked, and not refused."""
        if not isinstance(self._whole.x, Columns):
            return encoding.encode(self._whole.take(rows), schema, any_label=True)
        if not self._encoded or self._encoded[0] != schema:  # each column has a fixed cost, too high per client
            self._encoded = schema, encoding.encode(self._whole, schema, any_label=True)
        return self._encoded[1].take(rows)


class Pooled(RandomSplit):
    """A source split by an owner column. Each owner's rows can change or go, as its own file could, affecting no other.

    A format 1 run set its test rows aside first. Its schema has the source's hash, and it goes on as it began.
    """

    def __init__(self, settings: Settings, home: Path | None) -> None:
        super().__init__(settings, home)
        self._home = home
        self._newer: Pooled | None = None
        self._owned = partition.by_owner(self._whole, np.arange(len(self._whole)), settings.data)

    def survey(self, excluded: Excluded = nothing_excluded) -> Survey:
        survey = self._surveyed(self._owned, None, excluded)[0]
        self.test(survey.schema)
        kept = [client for client in survey.clients if client not in self._settings.exclude]
        return with_row_indexes(survey, self._settings, kept, excluded, partial(self._own, survey.schema, None))

    def client_data(
        self, client: str, schema: Schema, state: Path | None = None, omitted: Omitted = NOTHING
    ) -> ClientData:
        if schema.source_sha256:
            return super().client_data(client, schema, state, omitted)
        return self._now()._own(schema, state, client, omitted)

    def owners(self, schema: Schema) -> Iterable[str]:
        return () if schema.source_sha256 else self._now()._owned

    def stamp(self, client: str) -> str:
        return files.stamp(self._settings.data.source)

    def describe_whole(self, schema: Schema, omitted: Mapping[str, Omitted], state: State) -> Schema:
        if schema.source_sha256:
            return super().describe_whole(schema, omitted, state)
        now = self._now()
        inputs, labelled = np.zeros((2, len(now._whole)), bool)
        for client, own in omitted.items():
            shown = now._own(schema, state(client), client, own).shown()
            inputs[now._owned[client]], labelled[now._owned[client]] = shown
        return now._describe(inputs, labelled, agreement.keeping_roles(self._settings, schema))

    def test(self, schema: Schema) -> Rows | None:
        return super().test(schema) if schema.source_sha256 or self._given_test else None

    def transfer(self, schema: Schema) -> None:
        return None  # every row is a client's

    def _now(self) -> Pooled:
        """Give the source as its file now is."""
        if (self._newer or self)._stamp != self.stamp(""):
            self._newer = Pooled(self._settings, self._home)
        return self._newer or self

    def _own(self, schema: Schema, state: Path | None, client: str, omitted: Omitted) -> FileData:
        if client not in self._owned:
            raise Refused(f'{self._whole.origin} has no rows of client "{client}".')
        rows = self._owned[client]
        contents = Contents(self._whole.take(rows), self._whole.take(rows[:0]) if self._given_test else None)
        return FileData.of(contents, self._settings, schema, state, omitted, self._stamp, self._rows(rows, schema))
