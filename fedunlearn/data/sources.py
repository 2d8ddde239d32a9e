"""Who holds which rows: one data set dealt out, or a file, folder or Dataset for each client."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fedunlearn import draws
from fedunlearn.data import encoding, files, folders, partition
from fedunlearn.data.functions import read_function
from fedunlearn.data.register import Register, unknown_rows
from fedunlearn.data.rows import Rows
from fedunlearn.data.schema import Schema
from fedunlearn.data.settings import is_function, is_path
from fedunlearn.data.table import Columns, Contents, Table
from fedunlearn.errors import Refused
from fedunlearn.settings.definition import Settings

SURVEYED_AT_ONCE = 2048


@dataclass(frozen=True)
class Holding:
    """One client's data."""

    train: Rows
    held_out: Rows
    register: Register | None = None
    """Kept where the rows come from a file that may change."""

    def problem(self, ids: Sequence[str]) -> str | None:
        """Why a request for these rows cannot be trusted to mean them, if it cannot."""
        return self.register.problem(ids) if self.register else unknown_rows(ids, self.train.keys)


@dataclass(frozen=True)
class Survey:
    """What is fixed at the start of a run."""

    schema: Schema
    clients: list[str]
    empty: list[str]


class Source(Protocol):
    def survey(self) -> Survey:
        """Read everything once, so that bad data is refused before a run is made."""

    def holding(self, client: str, schema: Schema, state: Path | None = None) -> Holding:
        """`state` is the client's own folder, once there is a run."""

    def test(self, schema: Schema) -> Rows | None:
        """The server's test rows; none where each client holds out its own."""

    def transfer(self, schema: Schema) -> Rows | None:
        """The share of a split source that is set aside for a `purge` run with no transfer file."""


def open_source(settings: Settings, home: Path | None = None) -> Source:
    """`home` is the experiment's folder, where `module:function` names are looked up."""
    source = settings.data.source
    separate = is_function(source) or (is_path(source) and folders.is_federation(Path(source)))
    return (ClientFiles if separate else Split)(settings, home)


def read_holding(path: Path, settings: Settings, schema: Schema, state: Path | None) -> Holding:
    """A client's own file or folder."""
    return _holding(files.read(path, settings.data), settings, schema, state)


def describe_file(path: Path, settings: Settings) -> list[tuple[str, Schema]]:
    """All that a site tells the server about its data, for `encoding.agree`."""
    contents = files.read(path, settings.data)
    return [(path.name, encoding.describe(contents.rows, settings, [contents.test]))]


def public_schema(settings: Settings) -> Schema | None:
    """The schema, where the settings give it without a word from any client."""
    if settings.data.reference:
        return encoding.agree(describe_file(Path(settings.data.reference), settings), settings)
    return encoding.stated(settings)


def test_file(settings: Settings, home: Path | None = None) -> Table | None:
    name = settings.data.test
    if not name:
        return None
    if is_function(name):
        return read_function(name, home, settings.seed).rows
    return files.read_test(name, settings.data)


def _schema(settings: Settings, parties: Iterable[Contents], test: Table | None) -> Schema:
    described = ((own.rows.origin, encoding.describe(own.rows, settings, [own.test, test])) for own in parties)
    return (public_schema(settings) if settings.data.reference else None) or encoding.agree(described, settings)


def _holding(contents: Contents, settings: Settings, schema: Schema, state: Path | None) -> Holding:
    """Whether a row is held out depends on its record id alone."""
    table = contents.rows.first(settings.data.limit)
    rows = encoding.encode(table, schema)
    register = Register(state, rows, table.numbered, table.paths) if state else None
    rows = register.rows if register else rows
    if contents.test is not None:
        return Holding(rows, encoding.encode(contents.test, schema), register)
    share = 0 if settings.data.test else settings.data.test_share
    held = draws.uniform(rows.keys, settings.seed, "held out") < share
    return Holding(rows.take(~held), rows.take(held), register)


@dataclass(frozen=True)
class ClientFiles:
    """Each client has a file or folder of its own, or a Dataset from the user's function."""

    settings: Settings
    home: Path | None = None

    def survey(self) -> Survey:
        if not self._readers:
            raise Refused(f"{self.settings.data.source} holds no data: {files.FORMATS}.")
        parties = {client: read() for client, read in self._readers.items()}
        schema = _schema(self.settings, parties.values(), self._test)
        self.test(schema)
        empty = [client for client, own in parties.items() if not _holding(own, self.settings, schema, None).train]
        return Survey(schema, list(parties), empty)

    def holding(self, client: str, schema: Schema, state: Path | None = None) -> Holding:
        if client not in self._readers:
            raise Refused(f'{self.settings.data.source} has no file for client "{client}".')
        return _holding(self._readers[client](), self.settings, schema, state)

    def test(self, schema: Schema) -> Rows | None:
        return encoding.encode(self._test, schema) if self._test else None

    def transfer(self, schema: Schema) -> None:
        return None  # rows are never drawn from a client's file

    @cached_property
    def _readers(self) -> dict[str, Callable[[], Contents]]:
        data = self.settings.data
        if is_function(data.source):
            read = partial(read_function, data.source, self.home, self.settings.seed)
            return {str(client): partial(read, str(client)) for client in range(data.clients)}
        servers = {Path(name).resolve() for name in (data.test, data.reference, self.settings.purge.transfer) if name}
        paths = folders.clients(Path(data.source)).items()
        return {name: partial(files.read, path, data) for name, path in paths if path.resolve() not in servers}

    @cached_property
    def _test(self) -> Table | None:
        return test_file(self.settings, self.home)


class Split:
    """Test rows are set aside first, and the rest is dealt to clients "0", "1", and so on, or to its owners."""

    def __init__(self, settings: Settings, home: Path | None) -> None:
        data, rng = settings.data, draws.generator(settings.seed, "split")
        contents = files.read(data.source, data)
        self._settings, self._whole = settings, contents.rows.first(data.limit)
        self._given_test = test_file(settings, home) or contents.test
        pool = np.arange(len(self._whole))
        self._test_rows, pool = _set_aside(pool, data.test_share, rng) if not self._given_test else (pool[:0], pool)
        self._transfer_rows = pool[:0]
        if settings.strategy == "purge" and not settings.purge.transfer and not data.owner_column:
            self._transfer_rows, pool = _set_aside(pool, settings.purge.transfer_share, rng)
        self._parts = partition.deal(self._whole, pool, data, rng)
        digest = hashlib.sha256()
        for chunk in self._whole.chunks():
            digest.update(chunk)
        self._sha256 = digest.hexdigest()
        self._encoded: tuple[Schema, Rows] | None = None

    def survey(self) -> Survey:
        schema = _schema(self._settings, [Contents(self._whole)], self._given_test)
        schema = schema.model_copy(update={"source_sha256": self._sha256})
        self.test(schema)
        rest = np.concatenate([self._transfer_rows, *self._parts.values()])
        for start in range(0, len(rest), SURVEYED_AT_ONCE):
            self._rows(rest[start : start + SURVEYED_AT_ONCE], schema)
        return Survey(schema, list(self._parts), [name for name, rows in self._parts.items() if not len(rows)])

    def holding(self, client: str, schema: Schema, state: Path | None = None) -> Holding:
        if schema.source_sha256 != self._sha256:
            raise Refused(
                f"{self._whole.origin} has changed since training, so it would be split differently. "
                "Put the original file back."
            )
        rows = self._rows(self._parts[client], schema)
        return Holding(rows, rows.take(np.arange(0)))

    def test(self, schema: Schema) -> Rows | None:
        if self._given_test:
            return encoding.encode(self._given_test, schema)
        return self._rows(self._test_rows, schema) or None

    def transfer(self, schema: Schema) -> Rows | None:
        return self._rows(self._transfer_rows, schema) or None

    def _rows(self, rows: NDArray[np.intp], schema: Schema) -> Rows:
        if not isinstance(self._whole.x, Columns):
            return encoding.encode(self._whole.take(rows), schema)
        if not self._encoded or self._encoded[0] is not schema:  # each column has a fixed cost, too high per client
            self._encoded = schema, encoding.encode(self._whole, schema)
        return self._encoded[1].take(rows)


def _set_aside(rows: NDArray[np.intp], share: float, rng: np.random.Generator) -> tuple[NDArray[np.intp], ...]:
    aside = rng.permutation(len(rows)) < round(share * len(rows))
    return rows[aside], rows[~aside]
