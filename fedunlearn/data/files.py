"""Opening a file or folder with the reader that suits it."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from fedunlearn.core import seeding
from fedunlearn.core.schema import Schema
from fedunlearn.data import excel, folders, idx, images, labels, subjects
from fedunlearn.data.columns import from_arrow, of_texts
from fedunlearn.data.delimited import read_delimited
from fedunlearn.data.excel import read_excel
from fedunlearn.data.leaf import read_leaf
from fedunlearn.data.npz import read_npy, read_npz
from fedunlearn.data.parquet import read_json_lines, read_parquet
from fedunlearn.data.published import read_digits, read_flower_dataset
from fedunlearn.data.table import Contents, ImageFiles, Table, join
from fedunlearn.errors import Refused, suggest
from fedunlearn.settings.data import FLOWER_DATASETS, Data
from fedunlearn.settings.definition import Settings
from fedunlearn.system import resources

READERS: dict[str, Callable[[Path, Data], Contents]] = {
    ".npz": read_npz,
    ".npy": read_npy,
    **dict.fromkeys((".csv", ".tsv", ".txt", *folders.TEXT_TABLES), read_delimited),
    **dict.fromkeys(excel.SUFFIXES, read_excel),
    ".json": read_leaf,
    ".parquet": read_parquet,
    ".jsonl": read_json_lines,
}
FORMATS = "NPZ, IDX, CSV, TSV, Excel, Parquet, JSON Lines, LEAF's JSON, or a folder of images for each class"


def read(name: str | Path, data: Data) -> Contents:
    """Read rows to train on, each with a record id of its own."""
    contents = read_as_it_is(name, data)
    rows = contents.rows
    if rows.lacks and len(rows):
        raise Refused(rows.lacks)
    rows = subjects.checked(rows, data)
    if not rows.numbered:
        if (blank := rows.ids == "").any():
            raise Refused(f"{name}: row {blank.argmax()} (counting from 0) has no record id.")
        if len(set(rows.ids.tolist())) < len(rows):
            ids, counts = np.unique(rows.ids, return_counts=True)
            raise Refused(
                f'{name}: the record id "{ids[counts.argmax()]}" names {counts.max()} rows, not one. A column that '
                "names people, who may have several rows, belongs in data.subject-column."
            )
    return Contents(rows, contents.test)


def stamp(name: str | Path) -> str:
    """Make a stamp that changes when a file, or any file in a folder, does. It is empty for what is neither."""
    walk = os.walk(name) if Path(name).is_dir() else [("", [], [str(name)])]
    try:
        stats = [(file, Path(parent, file).stat()) for parent, _, names in walk for file in sorted(names)]
    except OSError:
        return ""
    return f"{seeding.seed_for(*(f'{file} {s.st_size} {s.st_ctime_ns}' for file, s in stats)):x}"


def read_test(name: str | Path, data: Data) -> Table:
    """Read a file's test split, or else all of its rows. They need no record ids."""
    contents = read_as_it_is(name, data)
    return contents.test or contents.rows


def read_inputs(data: Any, settings: Settings, schema: Schema) -> Table:
    """Read rows to predict for: an array, texts, named columns, or a file."""
    if isinstance(data, str | Path):
        return read_test(data, settings.data)
    try:
        if isinstance(data, Mapping) or hasattr(data, "columns"):
            return from_arrow("the table", pa.table(data), settings.data)
        x = np.atleast_1d(np.asarray(data, object) if schema.tokens and isinstance(data, list) else data)
        if x.ndim == 1 and x.dtype.kind in "UO":
            return Table.of("the array", of_texts(x))
        return Table.of("the array", np.array(x.tolist()) if x.dtype == object else x)
    except (ValueError, TypeError) as error:
        raise Refused(f"cannot take this {type(data).__name__} as rows: {error}") from None


def matching_test(rows: Table, test: Table | None) -> Table | None:
    """Spell a test table's labels as those of the training rows are."""
    return labels.without_final_dots(test, () if test is None or rows.y is None else np.unique(rows.y).tolist())


def read_as_it_is(name: str | Path, data: Data) -> Contents:
    """Read a file, a folder or a named data set, whether or not it can be trained on."""
    if name == "digits":
        return read_digits()
    if isinstance(name, str) and name.startswith(FLOWER_DATASETS):
        return read_flower_dataset(name, data)
    path = Path(name)
    if path.is_dir():
        return _folder(path, data)
    if not path.exists():
        beside = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
        raise Refused(f"there is no file {path}.{suggest(path.name, beside)}")
    resources.require_memory(path.stat().st_size, f"reading {path}", resources.SPLIT_IT)
    if idx.IMAGES.fullmatch(path.name):
        return idx.read_idx(path, data)
    if path.suffix.lower() in images.SUFFIXES:
        return Contents(Table.of(str(path), ImageFiles(np.array([path], object)), None, np.array([path.name])))
    if path.suffix.lower() not in READERS:
        raise Refused(f"cannot read {path}: save it as {FORMATS}.")
    return READERS[path.suffix.lower()](path, data)


def _folder(folder: Path, data: Data) -> Contents:
    def whole(paths: list[Path]) -> Table:
        return join(str(folder), [read_as_it_is(path, data).rows for path in paths])

    if splits := folders.splits(folder):
        test = next((whole(splits[name]) for name in folders.TEST_SPLITS if name in splits), None)
        return Contents(rows := whole(splits["train"]), matching_test(rows, test))
    if folders.is_image_folder(folder):
        return Contents(subjects.from_paths(folders.read_images(folder), data))
    if not (parts := folders.parts(folder)):
        raise Refused(f"{folder} holds no data: {FORMATS}.")
    return read_as_it_is(parts[0], data) if len(parts) == 1 else Contents(whole(parts))
