"""An export's `export.json`: where its model came from, what the model takes, and which files are the export's own."""

import hashlib
import json
from pathlib import Path
from typing import Any

FILE, MODEL = "export.json", "model.pt2"
MARK, FORMAT = "fedunlearn_export", 1
MAX_BYTES = 1 << 26


def read(folder: Path) -> dict[str, Any] | None:
    """Read what a folder's `export.json` says, or give None where the folder is no export."""
    try:
        with (folder / FILE).open("rb") as file:
            found = json.loads(file.read(MAX_BYTES))
    except OSError, ValueError, RecursionError:
        return None
    return found if isinstance(found, dict) and MARK in found and isinstance(found.get("files"), dict) else None


def own_files(folder: Path) -> dict[Path, str | None]:
    """List the files that an export wrote, with their hashes, and those that Python has compiled from them."""
    if not (found := read(folder)):
        return {}
    written = {folder / name: digest for name, digest in found["files"].items()}
    compiled = (path for path in folder.rglob("__pycache__/*.pyc") if _source(path) in written)
    return written | dict.fromkeys([*compiled, folder / FILE])


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _source(compiled: Path) -> Path:
    return compiled.parents[1] / f"{compiled.name.partition('.')[0]}.py"
