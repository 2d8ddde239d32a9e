"""Exports, predictions and reports that were written inside a run folder. They hold the model, so they go with it."""

import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from fedunlearn.errors import Refused
from fedunlearn.standalone import contents
from fedunlearn.storage import disk, tokens
from fedunlearn.storage.folder import FIRST_FILES, REPORT, SITES, RunFolder

HOOKS, BOARD = "hooks", "tensorboard"
"""The folders of the hooks' locks, and of TensorBoard's files."""
BOARD_FILES = "events.out.tfevents.*"
OWN = {*FIRST_FILES, SITES, HOOKS, tokens.OPERATOR_FILE}
DRAFT = ".draft"
"""Ends the name of a folder that an export is being written into."""


def announce(folder: RunFolder, path: Path) -> None:
    """Note a file or folder that is about to be written, if it lies in the run folder."""
    if not (path := path.resolve()).is_relative_to(folder.path):
        return
    name = path.relative_to(folder.path)
    if name.parts[0] in OWN:
        raise Refused(f"cannot write {path}: {name.parts[0]} is the run's own. Name another place.")
    with folder.database.transaction():
        folder.database.set_fact("outputs", sorted({*(folder.database.fact("outputs") or ()), str(name)}))


def delete(folder: RunFolder) -> None:
    """Delete what was made from an earlier model. Other files are the user's, and stay."""
    outputs = {REPORT, *(folder.database.fact("outputs") or ())}
    files, drafts = list(_files(folder)), [folder.path / name for name in outputs if name.endswith(DRAFT)]
    exports = [path.parent for path in files if path.name == contents.FILE and contents.read(path.parent)]
    exported = {path for export in exports for path in contents.own_files(export)}
    exported.update((folder.path / BOARD).glob(BOARD_FILES))  # a round's mean loss has the target's in it
    for path in sorted(files, key=lambda path: path.name == contents.FILE):  # it names the rest, also after a crash
        named = str(path.relative_to(folder.path)) in outputs or any(map(path.is_relative_to, drafts))
        if named or path in exported or _is_export(path):
            path.unlink(missing_ok=True)
            disk.sync(path.parent)
    for top in {*exports, *drafts} - {folder.path}:
        for path in (*sorted(top.rglob("*"), reverse=True), top):
            with suppress(OSError):  # only empty folders go
                path.rmdir()
    folder.database.set_fact("outputs", [])


def other_files(folder: RunFolder) -> Iterator[Path]:
    """List the files that are not the run's own. TensorBoard's are, as they are written again from the ledger."""
    return (path for path in _files(folder) if not (path.parent == folder.path / BOARD and path.match(BOARD_FILES)))


def _files(folder: RunFolder) -> Iterator[Path]:
    for entry in folder.path.iterdir():
        if entry.name.removesuffix("-journal").removesuffix(".partial") not in OWN:
            inside = entry.rglob("*") if entry.is_dir() and not entry.is_symlink() else [entry]
            yield from (path for path in inside if path.is_file() and not path.is_symlink())


def _is_export(path: Path) -> bool:
    """Say whether a file is an export, by its contents, as one can be renamed or copied in."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                return {"classes.json", "schema.json"} <= {Path(name).name for name in archive.namelist()}
        with safe_open(path, "numpy") as file:
            return {"classes", "schema"} <= set(file.metadata() or ())
    except SafetensorError, OSError, zipfile.BadZipFile:
        return False
