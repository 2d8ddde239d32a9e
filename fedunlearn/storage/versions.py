"""Every model that a run has served, by its hash alone, and the copies that were handed out."""

from collections import defaultdict
from typing import Literal

from pydantic import BaseModel, Field

from fedunlearn.storage.database import Database
from fedunlearn.storage.request import now
from fedunlearn.storage.requests import Requests

TABLES = (
    "CREATE TABLE versions (number INTEGER PRIMARY KEY, sha256 TEXT NOT NULL, round INTEGER NOT NULL, at TEXT)",
    "CREATE TABLE copies (version INTEGER NOT NULL, body TEXT NOT NULL)",
)


class ModelCopy(BaseModel, frozen=True):
    kind: Literal["export", "download"]
    by: str
    place: str = ""
    """The file or folder of an export, or the address that a download went to."""
    at: str = Field(default_factory=now)


class ModelVersion(BaseModel, frozen=True):
    number: int
    model_sha256: str
    round: int
    """How many rounds it had been trained for."""
    served_at: str | None
    """None for a model from before the run kept a history, which is known only as a receipt or the ledger names it."""
    copies: list[ModelCopy] = []


class Versions:
    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self) -> list[ModelVersion]:
        with self._database.transaction(write=False):
            rows, copies = self._rows(), defaultdict(list)
            for number, body in self._database.execute("SELECT * FROM copies") if self._is_kept() else ():
                copies[number].append(ModelCopy.model_validate_json(body))
        return [ModelVersion(number=n, model_sha256=s, round=t, served_at=at, copies=copies[n]) for n, s, t, at in rows]

    def latest(self) -> int | None:
        number: int | None = self._database.execute("SELECT max(number) FROM versions")[0][0]
        return number

    def add(self, sha256: str | None, rounds: int) -> None:
        """Record the model that is about to be served, if there is one and it is another than the last."""
        self.keep()
        last = self._database.execute("SELECT sha256 FROM versions ORDER BY number DESC LIMIT 1")
        if sha256 and last != [(sha256,)]:
            self._database.execute("INSERT INTO versions VALUES (NULL, ?, ?, ?)", sha256, rounds, now())

    def add_copy(self, sha256: str, copy: ModelCopy) -> None:
        with self._database.transaction():
            self.keep()
            sql = "INSERT INTO copies SELECT number, ? FROM versions WHERE sha256 = ? ORDER BY number DESC LIMIT 1"
            self._database.execute(sql, copy.model_dump_json(), sha256)

    def _is_kept(self) -> bool:
        return bool(self._database.execute("SELECT 1 FROM sqlite_master WHERE name = 'versions'"))

    def keep(self) -> None:
        """Start the history, if the run has none, from the models that its ledger names."""
        if not self._is_kept():
            known = self._rows()
            for table in TABLES:
                self._database.execute(table)
            self._database.execute_many("INSERT INTO versions VALUES (?, ?, ?, ?)", known)

    def _rows(self) -> list[tuple[int, str, int, str | None]]:
        if self._is_kept():
            return self._database.execute("SELECT * FROM versions ORDER BY number")
        applied = [request for request in Requests(self._database).all() if request.model_after]
        served = self._database.fact("served") or {}
        models = [(sha256, r.round or 0) for r in applied for sha256 in (r.model_before, r.model_after)]
        rows: list[tuple[int, str, int, str | None]] = []
        for sha256, rounds in (*models, (served.get("sha256"), served.get("rounds", 0))):
            if sha256 and not (rows and rows[-1][1] == sha256):
                rows.append((len(rows) + 1, sha256, rounds, None))
        return rows
