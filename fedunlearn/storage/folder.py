"""A run folder: the whole state of one federation."""

import copy
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from filelock import FileLock, Timeout

from fedunlearn.core import seeding
from fedunlearn.core.schema import Schema
from fedunlearn.errors import Damaged, Refused
from fedunlearn.settings.data import is_path
from fedunlearn.settings.definition import Settings
from fedunlearn.settings.run_config import RunConfig
from fedunlearn.storage import disk, format_1, manifest, receipts, seal
from fedunlearn.storage.database import Database
from fedunlearn.storage.exclusions import Exclusions
from fedunlearn.storage.key_files import ID_KEY, ROW_KEY, IdKey
from fedunlearn.storage.manifest import FORMAT, Manifest
from fedunlearn.storage.requests import Requests
from fedunlearn.storage.searches import Searches
from fedunlearn.storage.store import Store
from fedunlearn.storage.versions import Versions

MANIFEST, LEDGER, LOCK, STORE, SITES = "run.json", "ledger.sqlite", "lock", "store", "sites"
REPORT = "report.html"
FIRST_FILES = {MANIFEST, LEDGER, LOCK, STORE, receipts.PRIVATE_KEY, receipts.PUBLIC_KEY, ROW_KEY.name, ID_KEY.name}
"""What a run folder has from its start."""


class Busy(Refused):
    """The refusal given while another process has the run's lock."""


def is_run(path: Path) -> bool:
    return (path / MANIFEST).is_file()


class RunFolder:
    """A run on disk. Anyone may read it or queue a request, but only the holder of its lock changes anything else."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).resolve()
        if not is_run(self.path):
            raise Refused(f"{path} is not a run folder. `fedunlearn train --out {path}` makes one.")
        if not (self.path / LEDGER).is_file():
            raise Refused(f"{path} has lost its {LEDGER}. Restore it from a backup.")
        self.database = Database(self.path / LEDGER)
        self.store = Store(self.path / STORE, self.database)
        self.requests = Requests(self.database)
        self.versions, self.searches = Versions(self.database), Searches(self.database)
        self.id_key = IdKey(self.path, self.database)
        self._exclusions: Exclusions | None = None
        self._supposed: Manifest | None = None
        self._read: tuple[tuple[int, int], str | None, Manifest] | None = None
        self.manifest  # noqa: B018  a folder that cannot be read is refused now

    @classmethod
    def create(
        cls, path: Path, contents: Manifest, descriptions: Mapping[str, Schema] | None = None, id_key: str | None = None
    ) -> RunFolder:
        """Make a run folder. The manifest is written last, so one without it is of no value and can be made again.

        `id_key` is for contents that come from another run, and so hold that run's hashes.
        """
        refuse_other_files(path)
        path = path.resolve()
        try:
            (path / STORE).mkdir(parents=True, exist_ok=True, mode=0o700)
            path.chmod(0o700)
        except OSError as error:
            raise Refused(f"cannot make the run folder {path}: {error.strerror}.") from None
        with _locked(path):
            if is_run(path):
                raise Busy(f"another process has just started a run in {path}.")
            (path / LEDGER).unlink(missing_ok=True)
            (database := Database(path / LEDGER)).create()
            receipts.create_keys(path)
            ROW_KEY.create(path)
            if id_key:
                disk.write(path / ID_KEY.name, id_key.encode())
            store = Store(path / STORE, database)
            described = (seal.stage_description(store, *pair) for pair in (descriptions or {}).items())
            with database.transaction():
                (key := IdKey(path, database)).save()
                contents = contents.with_ids_hashed(key())
                store.adopt([*seal.stage_start(store, contents), *described])
                seal.renew(database, store, contents.config.run, receipts.signing_key(path))
            _write_manifest(path, contents.model_copy(update={"format": FORMAT}))
        return cls(path)

    @property
    def manifest(self) -> Manifest:
        if self._supposed:
            return self._supposed
        stamp, known = self._stamp(), self._read
        rows = self.database.execute("SELECT notes FROM artefacts WHERE kind = ? AND key = ?", seal.RUN, seal.SCHEMA)
        notes = rows[0][0] if rows else None
        if known is None or known[:2] != (stamp, notes):
            with self.database.reading():
                from_ledger = dict(json.loads(notes)) if notes else None
            self._read = known = stamp, notes, manifest.parse(self.path / MANIFEST, from_ledger)
        return known[2]

    @property
    def config(self) -> RunConfig:
        return self.manifest.config

    @property
    def settings(self) -> Settings:
        known = None if self._supposed else self._read  # they are in the file, which spares a look at the ledger
        return (known[2] if known and known[0] == self._stamp() else self.manifest).config.settings

    @cached_property
    def signing_key(self) -> Ed25519PrivateKey:
        return receipts.signing_key(self.path)

    def supposing(self, **changes: object) -> RunFolder:
        """View the run as it would read with these changes to its config, to work with before they are stored."""
        view = copy.copy(self)
        view._supposed = self.manifest.with_config(**changes)
        return view

    def exclusions(self) -> Exclusions:
        """Read the exclusions. The object is reused until something changes, as its work grows with the roster."""
        manifest, requests, known = self.manifest, self.requests.all(), self._exclusions
        if known is None or known.manifest is not manifest or known.requests != requests:
            self._exclusions = known = Exclusions(manifest, requests, self.id_key)
        return known

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Take the lock, check the ledger, and delete the files that an interrupted holder left unnamed."""
        with _locked(self.path):
            self.require_sealed()
            if self.manifest.format < FORMAT:
                self._upgrade()
            if self.manifest.location != self.path and self._finds_its_data():
                self.amend()
            self.store.delete_unnamed()
            try:
                yield
            except OSError:  # most often a full disk, which what was half written should not keep full
                self.store.delete_unnamed()
                raise

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Open a transaction that changes what is stored, served or signed, and seals the result."""
        with self.database.transaction():
            yield
            seal.renew(self.database, self.store, self.config.run, self.signing_key)

    def seal_problems(self, key: Ed25519PublicKey) -> list[str]:
        """Say where the stored state is not the one that the receipts led to."""
        with self.database.transaction(write=False):
            if self.manifest.format == 1 and not self.database.fact("seal"):
                return list(format_1.problems(self.database, self.settings, self.requests.all()))
            return list(seal.problems(self.database, self.store, self.manifest, key))

    def require_sealed(self) -> None:
        """Refuse a ledger that was tampered with, so that nothing is computed from it or signed."""
        if problems := self.seal_problems(receipts.public_key(self.path / receipts.PUBLIC_KEY)):
            raise Damaged(f"{self.path} is damaged: {problems[0]} Restore it from a backup.")

    @contextmanager
    def alone(self) -> Iterator[bool]:
        """Take the lock if it is free, change nothing, and say whether it was."""
        with ExitStack() as stack:
            try:
                stack.enter_context(_locked(self.path))
            except Busy:
                yield False
            else:
                yield True

    def is_locked(self) -> bool:
        try:
            with _locked(self.path, patience=0):
                return False
        except Busy:
            return True
        except PermissionError:  # a read-only copy, such as an auditor's
            return False

    def amend(self, **changes: object) -> None:
        _write_manifest(self.path, self.manifest.model_copy(update=changes))

    def drop_site(self, client: str) -> None:
        """Delete a simulated client's own disk."""
        if (site := site_folder(self.path, client)).exists():
            shutil.rmtree(site)
            disk.sync(site.parent)

    def _upgrade(self) -> None:
        """Bring the folder to this format. The ledger goes first, so that after a crash it reads as either format."""
        ROW_KEY.create(self.path)
        with self.changing():
            self.id_key.save()
            self.versions.keep()
            if self.manifest.format == 1:
                self.store.adopt(seal.stage_start(self.store, self.manifest))
        self.amend(format=FORMAT)

    def _finds_its_data(self) -> bool:
        """Say whether a moved run finds its data. Until then its old place is kept, as the data may yet follow."""
        source = self.settings.data.source
        return self.manifest.deployed or not is_path(source) or Path(source).exists()

    def _stamp(self) -> tuple[int, int]:
        stat = (self.path / MANIFEST).stat()
        return stat.st_ino, stat.st_mtime_ns


def site_folder(run: Path, client: str) -> Path:
    """Locate a simulated client's own disk. Ids are users' text, so they never become paths."""
    return run / SITES / f"{seeding.seed_for(client):016x}"


def refuse_other_files(path: Path) -> None:
    if not path.exists():
        return
    if not path.is_dir():
        raise Refused(f"{path} is a file. Name a new or empty folder.")
    names = {entry.name.removesuffix(".partial").removesuffix("-journal") for entry in path.iterdir()}
    store = path / STORE
    half_made = STORE in names and names <= FIRST_FILES and store.is_dir() and not any(store.iterdir())
    if names and not half_made:
        raise Refused(f"{path} already holds other files, such as {min(names)}. Name a new or empty folder.")


def _write_manifest(path: Path, contents: Manifest) -> None:
    disk.write(path / MANIFEST, contents.model_copy(update={"location": path}).file_contents())


def _locked(path: Path, patience: float = 0.05) -> AbstractContextManager[object]:
    """Take a run's lock. The default patience outlasts another process's look at whether the lock is held."""
    try:
        return FileLock(path / LOCK, mode=0o600, thread_local=False).acquire(timeout=patience, poll_interval=0.01)
    except Timeout:
        raise Busy(f"another process is working on {path}. Wait for it, or stop it first.") from None
