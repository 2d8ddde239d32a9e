"""Putting an export's folder in its place, whole or not at all, and never over a user's files."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedunlearn.errors import Refused
from fedunlearn.standalone import contents
from fedunlearn.storage import disk, outputs
from fedunlearn.storage.folder import RunFolder


def check(target: Path) -> None:
    """Refuse any place but a new folder, an empty one, or an earlier export as it was written."""
    if not target.parent.is_dir():
        raise Refused(f"cannot write {target}: there is no folder {target.parent}.")
    if target.exists() and not target.is_dir():
        raise Refused(f"{target} is a file. Name a new or empty folder.")
    if Path.cwd().is_relative_to(target):
        raise Refused(f"cannot write {target}: it would replace the working folder. Name a new folder.")
    own = contents.own_files(target)
    folders = {parent for path in own for parent in path.parents}
    for path in target.rglob("*"):
        if path.is_symlink() or not (path in own or path in folders or (path.name == "__pycache__" and path.is_dir())):
            raise Refused(f"{target} already holds other files, such as {path.name}. Name a new or empty folder.")
        if own.get(path) and contents.sha256(path) != own[path]:
            raise Refused(f"{path} has been changed since it was exported. Name a new or empty folder.")


@contextmanager
def draft(folder: RunFolder, target: Path) -> Iterator[Path]:
    """Make a hidden folder beside the target to write into. What is left in it at the end is deleted."""
    path = target.with_name(f".export-{secrets.token_hex(4)}{outputs.DRAFT}")
    outputs.announce(folder, target)
    outputs.announce(folder, path)
    try:
        (path / "new").mkdir(parents=True)
        yield path / "new"
    except OSError as error:
        raise Refused(f"cannot write {target}: {error.strerror or error}.") from None
    finally:
        shutil.rmtree(path, ignore_errors=True)


def sync(written: Path) -> None:
    for path in (*written.rglob("*"), written):
        disk.sync(path)


def move(written: Path, target: Path) -> None:
    """Give a finished draft its name. An earlier export takes the draft's place, and is deleted with it."""
    check(target)
    earlier = target.rename(written.with_name("earlier")) if contents.read(target) else None
    try:
        written.rename(target)
    except BaseException:
        if earlier:
            earlier.rename(target)
        raise
    disk.sync(target.parent)
