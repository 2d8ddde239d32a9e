"""Finding the images in a folder."""

import os
import unicodedata
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from . import images
from .table import ImageFiles, Table


def image_table(folder: Path, files: list[Path]) -> Table:
    """Make rows of a folder's images. A record id is the file's name, or its path if that is not unique."""
    paths = [unicodedata.normalize("NFC", file.relative_to(folder).as_posix()).split("/") for file in files]
    names = Counter(path[-1] for path in paths)
    ids = np.array([path[-1] if names[path[-1]] == 1 else "/".join(path) for path in paths])
    table = Table.of(str(folder), ImageFiles(np.array(files, object)), np.array([path[0] for path in paths]), ids)
    return replace(table, paths=np.array(["/".join(path) for path in paths]))


def entries(folder: Path) -> list[Path]:
    """List a folder, without hidden files, spreadsheets' lock files, and what archivers and Python leave behind."""
    return [folder / name for name in sorted(os.listdir(folder)) if not name.startswith((".", "~$", "__"))]  # noqa: PTH208


def is_image(path: Path) -> bool:
    return path.suffix.lower() in images.SUFFIXES


def is_subfolder(path: Path) -> bool:
    """Say whether it is a folder, other than a link back to one that the search has come through."""
    return path.is_dir() and not (path.is_symlink() and path.resolve() in map(Path.resolve, path.parents))


def own_images(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if is_image(path)]


def all_images(folder: Path) -> list[Path]:
    inner = [path for path in entries(folder) if not is_image(path) and is_subfolder(path)]
    return [*own_images(folder), *(file for path in inner for file in all_images(path))]
