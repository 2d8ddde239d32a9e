"""Telling whether a folder is one data set, or holds a file or folder for each client."""

import re
import unicodedata
from collections.abc import Container, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedunlearn.data import idx, leaf
from fedunlearn.errors import Refused
from fedunlearn.standalone import dialect, excel
from fedunlearn.standalone.image_folders import all_images, entries, image_table, is_image, is_subfolder, own_images
from fedunlearn.standalone.readers import TEXT_TABLES
from fedunlearn.standalone.table import Table
from fedunlearn.system.console import logger

SUFFIXES = (".npz", ".csv", ".tsv", ".parquet", ".jsonl")
NOTES = re.compile(
    r"(readme|licen[cs]e|notes|citation|changelog).*|[^.]*|.*\.(md|rst|pdf|names|toml|py|db|ini)", re.IGNORECASE
)
SPLIT = re.compile(r"(?:.*[-_])??(train|test|t10k|val|valid|validation|dev)(?:ing)?(?:-\d+-of-\d+.*)?", re.IGNORECASE)
TEST_SPLITS = ("test", "t10k", "validation", "valid", "val", "dev")


def parts(folder: Path) -> list[Path]:
    """List the data files in a folder, and the folders that hold data. Anything else is ignored."""
    found = [path for path in entries(folder) if _is_part(path)]
    found = found or ([] if own_images(folder) else _other_tables(folder))
    return [path for path in found if not (path.suffix == ".gz" and path.with_suffix("") in found)]


def splits(folder: Path) -> dict[str, list[Path]]:
    """Group a folder's parts under `train`, `test` and so on, or give nothing if they are not a data set's splits."""
    found = parts(folder)
    if [path.name for path in found] == ["data"] and found[0].is_dir():  # as the Hugging Face hub lays it out
        return splits(found[0])
    test = [path for path in found if path.suffix.lower() == ".test"]  # NAME.data and NAME.test, as UCI has them
    if len(found) == 2 and len({path.stem for path in found}) == 1 and test:
        return {"train": [path for path in found if path not in test], "test": test}
    matches = [match for path in found if (match := SPLIT.fullmatch(name_of(path)))]
    if len(matches) < len(found) or len({match.string[: match.start(1)] for match in matches}) > 1:
        return {}
    named: dict[str, list[Path]] = {}
    for path, match in zip(found, matches, strict=True):
        named.setdefault(match[1].lower(), []).append(path)
    return named if "train" in named else {}


def is_image_folder(folder: Path, levels: int = 0) -> bool:
    """Say whether it holds a folder of images for each class, or only images, or images `levels` folders down."""
    found = inner = parts(folder)
    for _ in range(levels - 1):
        inner = parts(inner[0]) if inner and inner[0].is_dir() else []
    if levels > 1 and inner and inner[0].is_dir() and not parts(inner[0]):
        return True
    if not found:
        return bool(own_images(folder))
    return 2 * sum(path.is_dir() and not parts(path) for path in found) > len(found)


def is_federation(folder: Path, levels: int = 0) -> bool:
    return folder.is_dir() and not splits(folder) and not is_image_folder(folder, levels)


def clients(folder: Path) -> dict[str, Path]:
    """List each client's file or folder, under its name less the suffix."""
    found: dict[str, Path] = {}
    names = set(map(name_of, usual := parts(folder)))
    for path in (*usual, *_other_tables(folder, names)):
        if path.is_dir() and not parts(path):
            logger.warning("%s holds images in no class's folder, so it is not a client.", path)
        elif found.setdefault(name_of(path), path) != path:
            raise Refused(f'{found[name_of(path)]} and {path} would both be client "{name_of(path)}".')
    return dict(sorted(found.items()))


def passed_over(folder: Path, read: Iterable[Path]) -> list[Path]:
    """List the files in a folder that may hold data, and are not among those that are `read` or inside them."""
    taken = set(read)
    files = [p for p in entries(folder) if p not in taken and not is_image(p) and not NOTES.fullmatch(p.name)]
    inner = (passed_over(path, parts(path)) for path in sorted(taken) if path.is_dir() and parts(path))
    labelled = any(idx.IMAGES.fullmatch(path.name) for path in taken)  # its labels are read along with it
    return [*(path for path in files if path.is_file() and not labelled), *(path for own in inner for path in own)]


def name_of(path: Path) -> str:
    """Give a path's name less its suffix, in NFC: macOS stores `ü` as two characters where a keyboard gives one."""
    pair = idx.IMAGES.fullmatch(path.name)
    return unicodedata.normalize("NFC", path.name if path.is_dir() else pair[1] if pair else path.stem)


def read_images(folder: Path) -> Table:
    """Read images in order of class and name, or else with their masks."""
    classes = [path for path in parts(folder) if path.is_dir()]
    if sorted(path.name.lower() for path in classes) == ["images", "masks"]:
        return _with_masks(folder, *sorted(classes, key=lambda path: path.name.lower()))
    files = [file for each in classes for file in all_images(each)] if classes else own_images(folder)
    if classes and (loose := own_images(folder)):
        logger.warning("%d images in %s are in no class's folder, and are left out.", len(loose), folder)
    table = image_table(folder, files)
    lacks = f"{folder} has no labels. Put its images in a folder for each class."
    return table if classes else replace(table, y=None, lacks=lacks)


def _with_masks(folder: Path, images: Path, masks: Path) -> Table:
    """Pair each image with the mask that has its path, less the suffix."""

    def name(file: Path, inside: Path) -> str:
        return unicodedata.normalize("NFC", file.relative_to(inside).with_suffix("").as_posix())

    files, found = all_images(images), dict[str, Path]()
    for mask in all_images(masks):
        if found.setdefault(name(mask, masks), mask) != mask:
            raise Refused(f"{found[name(mask, masks)]} and {mask} would be the mask of the same image.")
    table = image_table(folder, files)
    if alone := next((file for file in files if name(file, images) not in found), None):
        return replace(table, y=None, lacks=f"{alone} has no mask of the same name in {masks}.")
    return replace(table, y=np.array([found[name(file, images)] for file in files], object))


def _is_data(path: Path) -> bool:
    return (path.suffix.lower() in SUFFIXES or bool(idx.IMAGES.fullmatch(path.name))) and not path.is_dir()


def _other_tables(folder: Path, taken: Container[str] = ()) -> list[Path]:
    """List the tables in formats that notes and working copies have too, and the folders that hold only those."""

    def holds_table(path: Path) -> bool:
        if path.is_dir():
            return is_subfolder(path) and bool(parts(path))
        if NOTES.fullmatch(path.name) or not path.is_file():
            return False
        suffix = path.suffix.lower()
        return dialect.is_table(path) if suffix == ".txt" else suffix in known or leaf.is_leaf(path)

    known = (*TEXT_TABLES, *excel.SUFFIXES)
    return [path for path in entries(folder) if name_of(path) not in taken and holds_table(path)]


def _is_part(path: Path) -> bool:
    """Say whether it is a data file, or a folder with data or images somewhere in it."""
    return _is_data(path) or (is_subfolder(path) and any(is_image(inner) or _is_part(inner) for inner in entries(path)))
