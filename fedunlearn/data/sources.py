"""Who holds which rows: one data set dealt out, or a folder with a file for each client."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np

from fedunlearn import draws
from fedunlearn.data import encoding, files, partition
from fedunlearn.data.register import Register, unknown_rows
from fedunlearn.data.rows import Rows
from fedunlearn.data.schema import Schema
from fedunlearn.data.table import Table
from fedunlearn.errors import Refused
from fedunlearn.settings.definition import Settings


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


def open_source(settings: Settings) -> Source:
    source = settings.data.source
    return ClientFiles(settings) if Path(source).is_absolute() and Path(source).is_dir() else Split(settings)


def read_holding(path: Path, settings: Settings, schema: Schema, state: Path | None) -> Holding:
    """A client's own file. Whether a row is held out depends on its record id alone."""
    contents = files.read(path, settings.data)
    rows = encoding.encode(contents.rows.take(slice(settings.data.limit or None)), schema)
    register = Register(state, rows, contents.rows.numbered) if state else None
    rows = register.rows if register else rows
    if contents.test is not None:
        return Holding(rows, encoding.encode(contents.test, schema), register)
    share = 0 if settings.data.test else settings.data.test_share
    held = draws.uniform(rows.keys, settings.seed, "held out") < share
    return Holding(rows.take(~held), rows.take(held), register)


def describe_file(path: Path, settings: Settings) -> list[tuple[str, Schema]]:
    contents = files.read(path, settings.data)
    return [(t.origin, encoding.describe(t)) for t in (contents.rows, contents.test) if t is not None]


def test_file(settings: Settings) -> Table | None:
    if not settings.data.test:
        return None
    contents = files.read(settings.data.test, settings.data)
    return contents.test or contents.rows


@dataclass(frozen=True)
class ClientFiles:
    settings: Settings

    @cached_property
    def _paths(self) -> dict[str, Path]:
        return files.client_files(Path(self.settings.data.source))

    def survey(self) -> Survey:
        if not self._paths:
            raise Refused(f"{self.settings.data.source} holds no data files ({', '.join(files.READERS)}).")
        described = [part for path in self._paths.values() for part in describe_file(path, self.settings)]
        if test := test_file(self.settings):
            described.append((test.origin, encoding.describe(test)))
        schema = encoding.agree(described)
        self.test(schema)
        empty = [client for client in self._paths if not self.holding(client, schema).train]
        return Survey(schema, list(self._paths), empty)

    def holding(self, client: str, schema: Schema, state: Path | None = None) -> Holding:
        if client not in self._paths:
            raise Refused(f'{self.settings.data.source} has no file for client "{client}".')
        return read_holding(self._paths[client], self.settings, schema, state)

    def test(self, schema: Schema) -> Rows | None:
        test = test_file(self.settings)
        return encoding.encode(test, schema) if test else None

    def transfer(self, schema: Schema) -> None:
        return None  # rows are never drawn from a client's file


class Split:
    """Test rows are set aside first, and the rest is dealt to clients "0", "1", and so on."""

    def __init__(self, settings: Settings) -> None:
        data, rng = settings.data, draws.generator(settings.seed, "split")
        contents = files.read(data.source, data)
        pool = contents.rows.take(slice(data.limit or None))
        test = test_file(settings) or contents.test
        if test is None:
            test, pool = _set_aside(pool, data.test_share, rng)
        self._schema = encoding.agree((t.origin, encoding.describe(t)) for t in (pool, test))
        self._transfer = None
        if settings.strategy == "purge" and not settings.purge.transfer:
            self._transfer, pool = _set_aside(pool, settings.purge.transfer_share, rng)
        self._pool, self._test = pool, test
        assert pool.y is not None  # `describe` refuses a table without labels
        self._parts = (
            partition.iid(len(pool), data.clients, rng)
            if data.partition == "iid"
            else partition.dirichlet(pool.y, data.clients, data.alpha, rng)
        )
        digest = hashlib.sha256()
        for array in (pool.x, pool.y, pool.ids):
            digest.update(np.ascontiguousarray(array).data)
        self._sha256 = digest.hexdigest()

    def survey(self) -> Survey:
        schema = self._schema.model_copy(update={"source_sha256": self._sha256})
        self.test(schema)
        clients = [str(number) for number in range(len(self._parts))]
        return Survey(schema, clients, [client for client in clients if not self.holding(client, schema).train])

    def holding(self, client: str, schema: Schema, state: Path | None = None) -> Holding:
        if schema.source_sha256 != self._sha256:
            raise Refused(
                f"{self._pool.origin} has changed since training, so it would be split differently. "
                "Put the original file back."
            )
        rows = encoding.encode(self._pool.take(self._parts[int(client)]), schema)
        return Holding(rows, rows.take(np.arange(0)))

    def test(self, schema: Schema) -> Rows | None:
        return encoding.encode(self._test, schema) if self._test else None

    def transfer(self, schema: Schema) -> Rows | None:
        return encoding.encode(self._transfer, schema) if self._transfer else None


def _set_aside(table: Table, share: float, rng: np.random.Generator) -> tuple[Table, Table]:
    aside = rng.permutation(len(table)) < round(share * len(table))
    return table.take(aside), table.take(~aside)
