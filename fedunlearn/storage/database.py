"""The SQLite file that says what a run holds. What it does not name does not count."""

import json
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from fedunlearn.errors import Damaged

TABLES = """
CREATE TABLE IF NOT EXISTS artefacts (
    kind TEXT, key TEXT, file TEXT, sha256 TEXT, notes TEXT NOT NULL, PRIMARY KEY (kind, key));
CREATE TABLE IF NOT EXISTS made_from (artefact TEXT, source TEXT, PRIMARY KEY (artefact, source)) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS by_source ON made_from (source);
CREATE TABLE IF NOT EXISTS held_artefacts AS SELECT * FROM artefacts;
CREATE TABLE IF NOT EXISTS held_made_from AS SELECT * FROM made_from;
CREATE TABLE IF NOT EXISTS requests (number INTEGER PRIMARY KEY, id TEXT UNIQUE NOT NULL, body TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS tokens (id TEXT PRIMARY KEY, sha256 TEXT NOT NULL, client TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
"""


class Database:
    """A run's ledger, with one connection for each thread.

    It uses a rollback journal, not a write-ahead log: deleted rows must not linger in a side file, and a
    reader's transaction then holds off the commit after which the files that it is reading are deleted.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._local = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return Database, (self.path,)

    def create(self) -> None:
        self.path.touch(mode=0o600)
        self._connection.executescript(f"BEGIN; {TABLES} COMMIT;")

    def execute(self, sql: str, *values: object) -> list[Any]:
        return self._connection.execute(sql, values).fetchall()

    def execute_many(self, sql: str, rows: Sequence[Sequence[object]]) -> None:
        self._connection.executemany(sql, rows)

    @contextmanager
    def transaction(self, write: bool = True) -> Iterator[None]:
        """Run the block as one transaction, all or nothing. Inside another transaction it is part of that one."""
        if self._connection.in_transaction:
            yield
            return
        self._connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        with self._connection, nullcontext() if write else self.reading():
            yield

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Report errors as damage, around code that fails only where what is stored is not what was written."""
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            raise Damaged(f"{self.path.parent} is damaged ({cause}). Restore it from a backup.") from error

    def fact(self, name: str) -> Any:
        rows = self.execute("SELECT value FROM facts WHERE name = ?", name)
        return json.loads(rows[0][0]) if rows else None

    def set_fact(self, name: str, value: object) -> None:
        self.execute("INSERT OR REPLACE INTO facts VALUES (?, ?)", name, json.dumps(value))

    @property
    def _connection(self) -> sqlite3.Connection:
        if not hasattr(self._local, "connection"):
            uri = f"{self.path.as_uri()}?mode=rw"
            connection = sqlite3.connect(uri, uri=True, timeout=600, isolation_level=None)
            # EXTRA also syncs the journal's removal, which is the moment of commit.
            connection.executescript("PRAGMA secure_delete = ON; PRAGMA synchronous = EXTRA;")
            self._local.connection = connection
        opened: sqlite3.Connection = self._local.connection
        return opened
