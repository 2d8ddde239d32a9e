"""Stored tensors, each with a record of what it was made from.

Erasure follows those records: whatever descends from a forgotten client, or from an artefact that has been
replaced, goes with it. No method needs to know what the others have stored.
"""

import hashlib
import json
import secrets
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedunlearn.errors import FedUnlearnError
from fedunlearn.storage import disk
from fedunlearn.storage.database import Database

if TYPE_CHECKING:
    from torch import Tensor

DESCENDANTS = """
WITH RECURSIVE doomed(name) AS (
    SELECT value FROM json_each(?) UNION SELECT artefact FROM made_from JOIN doomed ON source = name)
SELECT name FROM doomed
"""
RECORD = "kind, artefacts.key, file, sha256, notes"
NAMED = f"""
SELECT {RECORD} FROM json_each(?) CROSS JOIN artefacts
ON kind = json_extract(value, '$[0]') AND artefacts.key = json_extract(value, '$[1]')
"""
SOURCES = "SELECT artefact, source FROM made_from WHERE artefact IN (SELECT value FROM json_each(?))"
TALLY_BYTES = 512
"""Records can be chosen so that short hashes add up to a given sum. At this length they cannot."""
TALLY_MODULUS: int = 256**TALLY_BYTES


def client_source(client: str) -> str:
    """Give the name under which artefacts cite a client's data."""
    return f"client/{client}"


def rows_source(client: str) -> str:
    """Give the further name that an artefact cites if it cannot outlive the erasure of any of the client's rows."""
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
        tensors: Mapping[str, Tensor] | None = None,
        made_from: Iterable[str] = (),
        notes: Mapping[str, Any] | None = None,
    ) -> Staged:
        if tensors is None:
            return Staged(Artefact(kind, str(key), notes or {}), tuple(made_from))
        path = self.folder / f"{kind}-{secrets.token_hex(8)}.safetensors"
        disk.write_tensors(path, tensors)
        return self.stage_file(Artefact(kind, str(key), notes or {}, path.name, disk.sha256(path)), made_from)

    def stage_file(self, artefact: Artefact, made_from: Iterable[str]) -> Staged:
        """Stage an artefact whose file has just been written into the store."""
        disk.sync(path := self.folder / str(artefact.file))
        disk.sync(self.folder)
        self._checked[path.name] = path.stat().st_ctime_ns
        return Staged(artefact, tuple(made_from))

    def discard(self, staged: Iterable[Staged]) -> None:
        """Free the room of what will not be published after all."""
        for file in filter(None, (item.artefact.file for item in staged)):
            (self.folder / file).unlink()

    def get(self, kind: str, key: str | int) -> Artefact | None:
        return next(iter(self._select("WHERE kind = ? AND key = ?", kind, str(key))), None)

    def all(self, kind: str | None = None) -> list[Artefact]:
        return self._select("WHERE kind = ?", kind) if kind else self._select("")

    def starting(self, kind: str, prefix: str) -> list[Artefact]:
        """List the artefacts of a kind whose keys start with `prefix`."""
        return self._select("WHERE kind = ? AND key >= ? AND key < ?", kind, prefix, prefix + chr(sys.maxunicode))

    def made_from(self, source: str) -> list[str]:
        """List the names of the artefacts that cite `source` directly."""
        return [row[0] for row in self._database.execute("SELECT artefact FROM made_from WHERE source = ?", source)]

    def sources(self, artefact: Artefact) -> list[str]:
        return [row[1] for row in self._database.execute(SOURCES, json.dumps([artefact.name]))]

    def read(self, artefact: Artefact) -> dict[str, Tensor]:
        """Map an artefact's tensors from disk. Nothing is computed from a file that fails its hash."""
        from safetensors.torch import load_file

        return load_file(self.checked_path(artefact))

    def checked_path(self, artefact: Artefact) -> Path:
        path = self.folder / str(artefact.file)
        if not path.is_file():
            raise FedUnlearnError(f"{path}, which holds {artefact.name}, is missing.")
        changed = path.stat().st_ctime_ns
        if self._checked.get(path.name) != changed:
            if disk.sha256(path) != artefact.sha256:
                raise FedUnlearnError(f"{path}, which holds {artefact.name}, is truncated or altered.")
            self._checked[path.name] = changed
        return path

    def replace(self, staged: Sequence[Staged], erased: Iterable[str] = ()) -> None:
        """Drop from the ledger all that descends from `erased` or from a replaced artefact, and name the new."""
        database, names = self._database, [item.artefact.name for item in staged]
        roots = json.dumps([*erased, *names])
        with database.transaction():
            doomed = [row[0] for row in database.execute(DESCENDANTS, roots)]
            before, gone = self._tally(doomed), set(doomed).difference(names)
            database.execute_many("DELETE FROM artefacts WHERE kind = ? AND key = ?", [n.split("/", 1) for n in doomed])
            database.execute_many("DELETE FROM made_from WHERE artefact = ?", [(n,) for n in doomed])
            for item in staged:
                new = item.artefact
                if tainted := gone.intersection(item.made_from):
                    raise FedUnlearnError(f"{new.name} was made from {min(tainted)}, which is being erased.")
                record = new.kind, new.key, new.file, new.sha256, json.dumps(new.notes)
                database.execute("INSERT INTO artefacts VALUES (?, ?, ?, ?, ?)", *record)
                sources = [(new.name, source) for source in item.made_from]
                database.execute_many("INSERT OR IGNORE INTO made_from VALUES (?, ?)", sources)
            self._adjust(self._tally(names) - before)

    def expire(self, kind: str, key: str | int) -> None:
        """Let an artefact's tensors go. Its notes and its place in the records stay."""
        before = self._tally([f"{kind}/{key}"])
        sql = "UPDATE artefacts SET file = NULL, sha256 = NULL WHERE kind = ? AND key = ?"
        self._database.execute(sql, kind, str(key))
        self._adjust(self._tally([f"{kind}/{key}"]) - before)

    def hold(self) -> None:
        """Remember the store as it is, and keep its files whatever is replaced from now on."""
        for table in ("artefacts", "made_from"):
            self._database.execute(f"INSERT INTO held_{table} SELECT * FROM {table}")
        live = self.tallies()[0]
        self._set_tallies(live, live)

    def on_hold(self, kind: str) -> list[Artefact]:
        return self._select("WHERE kind = ?", kind, table="held_artefacts")

    def is_on_hold(self, artefact: Artefact) -> bool:
        sql = "SELECT 1 FROM held_artefacts WHERE kind = ? AND key = ?"
        return bool(self._database.execute(sql, artefact.kind, artefact.key))

    def end_hold(self, restore: bool) -> None:
        for table in ("artefacts", "made_from"):
            if restore:
                self._database.execute(f"DELETE FROM {table}")
                self._database.execute(f"INSERT INTO {table} SELECT * FROM held_{table}")
            self._database.execute(f"DELETE FROM held_{table}")
        live, held = self.tallies()
        self._set_tallies(held if restore else live, 0)

    def tallies(self) -> tuple[int, int]:
        """Read the sums of the hashes of all live records, and of all those on hold, as each change has left them.

        Keeping a sum costs a round its own records alone, where one hash of everything would cost more each round.
        """
        live, held = self._database.fact("tallies") or ("0", "0")
        return int(live, 16), int(held, 16)

    def recount(self) -> tuple[int, int]:
        """Compute the tallies from the records themselves."""
        live, held = (
            _tally(
                self._database.execute(f"SELECT {RECORD} FROM {prefix}artefacts AS artefacts"),
                self._database.execute(f"SELECT artefact, source FROM {prefix}made_from"),
            )
            for prefix in ("", "held_")
        )
        return live, held

    def adopt(self, staged: Sequence[Staged]) -> None:
        """Start the tallies of a ledger that has none, with `staged` added to it and to any state on hold."""
        self.replace(staged)
        if self._database.execute("SELECT 1 FROM held_artefacts LIMIT 1"):
            for artefact in (item.artefact for item in staged if not self.is_on_hold(item.artefact)):
                sql = "INSERT INTO held_artefacts SELECT * FROM artefacts WHERE kind = ? AND key = ?"
                self._database.execute(sql, artefact.kind, artefact.key)
        self._set_tallies(*self.recount())

    def strays(self) -> list[Path]:
        rows = self._database.execute("SELECT file FROM artefacts UNION ALL SELECT file FROM held_artefacts")
        named = {row[0] for row in rows}
        return [path for path in self.folder.iterdir() if path.name not in named]

    def delete_unnamed(self, among: Collection[str] | None = None) -> None:
        """Delete every file that the ledger does not name, or those of them `among` some.

        Only the holder of the run's lock may.
        """
        for path in (path for path in self.strays() if among is None or path.name in among):
            path.unlink()
            self._checked.pop(path.name, None)
        disk.sync(self.folder)

    def _tally(self, names: Sequence[str]) -> int:
        named = json.dumps([name.split("/", 1) for name in set(names)])
        return _tally(self._database.execute(NAMED, named), self._database.execute(SOURCES, json.dumps(names)))

    def _adjust(self, change: int) -> None:
        live, held = self.tallies()
        self._set_tallies((live + change) % TALLY_MODULUS, held)

    def _set_tallies(self, live: int, held: int) -> None:
        self._database.set_fact("tallies", [f"{live:x}", f"{held:x}"])

    def _select(self, where: str, *values: str, table: str = "artefacts") -> list[Artefact]:
        rows = self._database.execute(f"SELECT kind, key, notes, file, sha256 FROM {table} {where}", *values)
        return [Artefact(kind, key, json.loads(notes), file, digest) for kind, key, notes, file, digest in rows]


def _tally(records: Iterable[Sequence[Any]], sources: Iterable[Sequence[str]]) -> int:
    made_from = defaultdict(list)
    for name, source in sources:
        made_from[name].append(source)
    texts = (json.dumps([*record, sorted(made_from[f"{record[0]}/{record[1]}"])]) for record in records)
    return sum(int.from_bytes(hashlib.shake_256(text.encode()).digest(TALLY_BYTES)) for text in texts) % TALLY_MODULUS
