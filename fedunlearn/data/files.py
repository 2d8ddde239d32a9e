"""Opening a file or folder with the reader that suits it."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from fedunlearn.core import seeding
from fedunlearn.core.schema import Schema
from fedunlearn.data import folders, idx, labels, subjects
from fedunlearn.data.leaf import read_leaf
from fedunlearn.data.published import read_digits, read_flower_dataset
from fedunlearn.errors import Refused
from fedunlearn.settings.data import FLOWER_DATASETS, Data
from fedunlearn.settings.definition import Settings
from fedunlearn.standalone import readers
from fedunlearn.standalone.table import Contents, Table, join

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
    return readers.from_memory(data, settings.data, schema)


def matching_test(rows: Table, test: Table | None) -> Table | None:
    """Spell a test table's labels as those of the training rows are."""
    texts = np.unique(rows.y).tolist() if test and rows.y is not None and rows.y.dtype.kind == "U" else ()
    return labels.without_final_dots(test, texts)


def read_as_it_is(name: str | Path, data: Data) -> Contents:
    """Read a file, a folder or a named data set, whether or not it can be trained on."""
    if name == "digits":
        return read_digits()
    if isinstance(name, str) and name.startswith(FLOWER_DATASETS):
        return read_flower_dataset(name, data)
    path = Path(name)
    if path.is_dir():
        return _folder(path, data)
    own = idx.read_idx if idx.IMAGES.fullmatch(path.name) else read_leaf if path.suffix.lower() == ".json" else None
    return readers.read_file(path, data, own, FORMATS)


def _folder(folder: Path, data: Data) -> Contents:
    def whole(paths: list[Path]) -> Table:
        return join(str(folder), [read_as_it_is(path, data).rows for path in paths])

    if splits := folders.splits(folder):
        test = next((whole(splits[name]) for name in folders.TEST_SPLITS if name in splits), None)
        return Contents(rows := whole(splits["train"]), matching_test(rows, test))
    if folders.is_image_folder(folder, subjects.folder_levels(data)):
        return Contents(subjects.from_paths(folders.read_images(folder), data))
    if not (parts := folders.parts(folder)):
        raise Refused(f"{folder} holds no data: {FORMATS}.")
    return read_as_it_is(parts[0], data) if len(parts) == 1 else Contents(whole(parts))
