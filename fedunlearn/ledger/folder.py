"""A run folder: the whole state of one federation."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedunlearn import draws
from fedunlearn.errors import Refused
from fedunlearn.ledger import disk, manifest, receipts
from fedunlearn.ledger.database import Database
from fedunlearn.ledger.manifest import Brief, Manifest
from fedunlearn.ledger.requests import Requests
from fedunlearn.ledger.standing import Standing
from fedunlearn.ledger.store import Store
from fedunlearn.settings.definition import Settings

MANIFEST, LEDGER, LOCK, STORE, SITES = "run.json", "ledger.sqlite", "lock", "store", "sites"
REPORT = "report.html"


class Busy(Refused):
    """Another process holds the run."""


def is_run(path: Path) -> bool:
    return (path / MANIFEST).is_file()


class RunFolder:
    """Anyone may read it or queue a request. Only the holder of its lock changes anything else."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).resolve()
        if not is_run(self.path):
            raise Refused(f"{path} is not a run folder. `fedunlearn train --out {path}` makes one.")
        self._manifest = self._stamp(), manifest.parse(self.path / MANIFEST)
        if not (self.path / LEDGER).is_file():
            raise Refused(f"{path} has lost its {LEDGER}. Restore it from a backup.")
        self.database = Database(self.path / LEDGER)
        self.store = Store(self.path / STORE, self.database)
        self.requests = Requests(self.database)
        self._standing: Standing | None = None

    @classmethod
    def create(cls, path: Path, contents: Manifest) -> "RunFolder":
        """The manifest is written last, so a folder without one holds nothing of value and can be made again."""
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
            Database(path / LEDGER).create()
            receipts.create_keys(path)
            _write_manifest(path, contents)
        return cls(path)

    @property
    def manifest(self) -> Manifest:
        if (stamp := self._stamp()) != self._manifest[0]:
            self._manifest = stamp, manifest.parse(self.path / MANIFEST)
        return self._manifest[1]

    @property
    def brief(self) -> Brief:
        return self.manifest.brief

    @property
    def settings(self) -> Settings:
        return self.brief.settings

    def standing(self) -> Standing:
        """The same object for as long as nothing changes, as what it works out grows with the roster."""
        manifest, requests, known = self.manifest, self.requests.all(), self._standing
        if known is None or known.manifest is not manifest or known.requests != requests:
            self._standing = known = Standing(manifest, requests)
        return known

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Take the lock, and sweep away what an interrupted holder left unnamed."""
        with _locked(self.path):
            self.store.sweep()
            try:
                yield
            except OSError:  # most often a full disk, which what was half written should not keep full
                self.store.sweep()
                raise

    def is_held(self) -> bool:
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

    def _stamp(self) -> tuple[int, int]:
        stat = (self.path / MANIFEST).stat()
        return stat.st_ino, stat.st_mtime_ns


def site_folder(run: Path, client: str) -> Path:
    """A simulated client's own disk. Ids are users' text, so they never become paths."""
    return run / SITES / f"{draws.seed_for(client):016x}"


def refuse_other_files(path: Path) -> None:
    if not path.exists():
        return
    if not path.is_dir():
        raise Refused(f"{path} is a file. Name a new or empty folder.")
    names = {entry.name.removesuffix(".partial").removesuffix("-journal") for entry in path.iterdir()}
    ours = {MANIFEST, LEDGER, LOCK, STORE, receipts.PRIVATE_KEY, receipts.PUBLIC_KEY}
    half_made = STORE in names and names <= ours and (path / STORE).is_dir() and not any((path / STORE).iterdir())
    if names and not half_made:
        raise Refused(f"{path} already holds other files, such as {min(names)}. Name a new or empty folder.")


def _write_manifest(path: Path, contents: Manifest) -> None:
    disk.write(path / MANIFEST, contents.model_dump_json(indent=1).encode())


@contextmanager
def _locked(path: Path, patience: float = 0.05) -> Iterator[None]:
    """The default patience outlasts another process's look at whether the lock is held."""
    lock = FileLock(path / LOCK, mode=0o600)
    try:
        lock.acquire(timeout=patience, poll_interval=0.01)
    except Timeout:
        raise Busy(f"another process is working on {path}. Wait for it, or stop it first.") from None
    try:
        yield
    finally:
        lock.release()
