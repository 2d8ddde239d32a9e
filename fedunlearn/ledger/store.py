"""Stored tensors, each with a record of what it was made from.

Erasure follows those records: whatever descends from a forgotten client, or from an artefact that has been
replaced, goes with it. No method needs to know what the others have stored.
"""

import hashlib
import json
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedunlearn.errors import FedUnlearnError
from fedunlearn.ledger import disk
from fedunlearn.ledger.database import Database

if TYPE_CHECKING:
    from torch import Tensor

DESCENDANTS = """
WITH RECURSIVE doomed(name) AS (
    SELECT value FROM json_each(?) UNION SELECT artefact FROM made_from JOIN doomed ON source = name)
SELECT name FROM doomed
"""


def client_source(client: str) -> str:
    """The name under which artefacts cite a client's data."""
    return f"client/{client}"


def rows_source(client: str) -> str:
    """Cited besides, by an artefact that cannot outlive the erasure of any of the client's rows."""
    return f"rows/{client}"


@dataclass(frozen=True)
class Artefact:
    kind: str
    key: str
    notes: Mapping[str, Any] = field(default_factory=dict)
    """JSON that lives and dies with it."""
    file: str | None = None
    sha256: str | None = None

    @property
    def name(self) -> str:
        return f"{self.kind}/{self.key}"


@dataclass(frozen=True)
class Staged:
    """An artefact that is on disk, but counts for nothing until it is published."""

    artefact: Artefact
    made_from: Sequence[str]


class Store:
    def __init__(self, folder: Path, database: Database) -> None:
        self.folder = folder
        self._database = database
        self._checked: dict[str, int] = {}

    def stage(
        self,
        kind: str,
        key: str | int,
        tensors: Mapping[str, "Tensor"] | None = None,
        made_from: Iterable[str] = (),
        notes: Mapping[str, Any] | None = None,
    ) -> Staged:
        if tensors is None:
            return Staged(Artefact(kind, str(key), notes or {}), tuple(made_from))
        path = self.folder / f"{kind}-{secrets.token_hex(8)}.safetensors"
        disk.write_tensors(path, {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})
        self._checked[path.name] = path.stat().st_ctime_ns
        return Staged(Artefact(kind, str(key), notes or {}, path.name, _sha256(path)), tuple(made_from))

    def discard(self, staged: Iterable[Staged]) -> None:
        """Free the room of what will not be published after all."""
        for file in filter(None, (item.artefact.file for item in staged)):
            (self.folder / file).unlink()

    def get(self, kind: str, key: str | int) -> Artefact | None:
        return next(iter(self._select("WHERE kind = ? AND key = ?", kind, str(key))), None)

    def all(self, kind: str | None = None) -> list[Artefact]:
        return self._select("WHERE kind = ?", kind) if kind else self._select("")

    def made_from(self, source: str) -> list[str]:
        """The names of the artefacts that cite `source` directly."""
        return [row[0] for row in self._database.execute("SELECT artefact FROM made_from WHERE source = ?", source)]

    def read(self, artefact: Artefact) -> dict[str, "Tensor"]:
        """Its tensors, mapped from disk. Nothing is computed from a file that fails its hash."""
        from safetensors.torch import load_file

        return load_file(self.checked_path(artefact))

    def checked_path(self, artefact: Artefact) -> Path:
        path = self.folder / str(artefact.file)
        if not path.is_file():
            raise FedUnlearnError(f"{path}, which holds {artefact.name}, is missing.")
        changed = path.stat().st_ctime_ns
        if self._checked.get(path.name) != changed:
            if _sha256(path) != artefact.sha256:
                raise FedUnlearnError(f"{path}, which holds {artefact.name}, is truncated or altered.")
            self._checked[path.name] = changed
        return path

    def replace(self, staged: Sequence[Staged], erased: Iterable[str] = ()) -> None:
        """In the ledger, drop all that descends from `erased` or from a replaced artefact, and name the new."""
        erased = list(erased)
        with self._database.transaction():
            roots = json.dumps(erased + [item.artefact.name for item in staged])
            doomed = [row[0] for row in self._database.execute(DESCENDANTS, roots)]
            self._database.execute_many(
                "DELETE FROM artefacts WHERE kind = ? AND key = ?", [name.split("/", 1) for name in doomed]
            )
            self._database.execute_many("DELETE FROM made_from WHERE artefact = ?", [(n,) for n in doomed])
            gone = set(doomed) - {item.artefact.name for item in staged}
            for item in staged:
                new = item.artefact
                if tainted := gone.intersection(item.made_from):
                    raise FedUnlearnError(f"{new.name} was made from {min(tainted)}, which is being erased.")
                self._database.execute(
                    "INSERT INTO artefacts VALUES (?, ?, ?, ?, ?)",
                    *(new.kind, new.key, new.file, new.sha256, json.dumps(new.notes)),
                )
                self._database.execute_many(
                    "INSERT OR IGNORE INTO made_from VALUES (?, ?)", [(new.name, s) for s in item.made_from]
                )

    def expire(self, kind: str, key: str | int) -> None:
        """Let an artefact's tensors go. Its notes and its place in the records stay."""
        self._database.execute(
            "UPDATE artefacts SET file = NULL, sha256 = NULL WHERE kind = ? AND key = ?", kind, str(key)
        )

    def hold(self) -> None:
        """Remember the store as it is, and keep its files whatever is replaced from now on."""
        for table in ("artefacts", "made_from"):
            self._database.execute(f"INSERT INTO held_{table} SELECT * FROM {table}")

    def end_hold(self, restore: bool) -> None:
        for table in ("artefacts", "made_from"):
            if restore:
                self._database.execute(f"DELETE FROM {table}")
                self._database.execute(f"INSERT INTO {table} SELECT * FROM held_{table}")
            self._database.execute(f"DELETE FROM held_{table}")

    def strays(self) -> list[Path]:
        rows = self._database.execute("SELECT file FROM artefacts UNION ALL SELECT file FROM held_artefacts")
        named = {row[0] for row in rows}
        return [path for path in self.folder.iterdir() if path.name not in named]

    def sweep(self) -> None:
        """Delete every file that the ledger does not name. Only the holder of the run's lock may."""
        for path in self.strays():
            path.unlink()
            self._checked.pop(path.name, None)
        disk.sync(self.folder)

    def _select(self, where: str, *values: str) -> list[Artefact]:
        rows = self._database.execute(f"SELECT kind, key, notes, file, sha256 FROM artefacts {where}", *values)
        return [Artefact(kind, key, json.loads(notes), file, digest) for kind, key, notes, file, digest in rows]


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
