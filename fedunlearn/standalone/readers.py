"""Reading rows from one file, by its suffix, or from values in memory."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from . import excel, images, resources
from .columns import from_arrow, of_texts
from .delimited import read_delimited
from .errors import Refused, suggest
from .npz import read_npy, read_npz
from .parquet import read_json_lines, read_parquet
from .schema import Encoding, Reading
from .table import Contents, ImageFiles, Table

TEXT_TABLES = (".data", ".dat", ".tab", ".train", ".test")
READERS: dict[str, Callable[[Path, Reading], Contents]] = {
    ".npz": read_npz,
    ".npy": read_npy,
    **dict.fromkeys((".csv", ".tsv", ".txt", *TEXT_TABLES), read_delimited),
    **dict.fromkeys(excel.SUFFIXES, excel.read_excel),
    ".parquet": read_parquet,
    ".jsonl": read_json_lines,
    **dict.fromkeys(images.SUFFIXES, lambda path, _: Contents(_image_files(str(path), [path]))),
}
FORMATS = "CSV, TSV, Excel, Parquet, JSON Lines, NPZ, NPY or an image"


def read_file(
    path: Path, data: Reading, reader: Callable[[Path, Any], Contents] | None = None, formats: str = FORMATS
) -> Contents:
    """Read a file with the reader for its suffix, or with the caller's own."""
    if not path.exists():
        beside = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
        raise Refused(f"there is no file {path}.{suggest(path.name, beside)}")
    resources.require_memory(path.stat().st_size, f"reading {path}", resources.SPLIT_IT)
    if not (reader := reader or READERS.get(path.suffix.lower())):
        raise Refused(f"cannot read {path}: save it as {formats}.")
    return reader(path, data)


def from_memory(values: Any, data: Reading, schema: Encoding) -> Table:
    """Take an array, texts, image files' paths, named columns, or records of named cells as rows."""
    try:
        if isinstance(values, Mapping) and all(cell is None or np.isscalar(cell) for cell in values.values()):
            values = [values]
        if _is_list_of(values, Mapping):
            names = dict.fromkeys(name for record in values for name in record)
            values = {name: [record.get(name) for record in values] for name in names}
        if isinstance(values, Mapping) or hasattr(values, "columns"):
            return from_arrow("the table", pa.table(values), data)
        if not schema.columns and _is_list_of(values, str | Path) and all(map(names_an_image, values)):
            return _image_files("the list", list(map(Path, values)))
        x = np.atleast_1d(np.asarray(values, object) if schema.tokens and isinstance(values, list) else values)
        if x.ndim == 1 and x.dtype.kind in "UO":
            return Table.of("the array", of_texts(x))
        return Table.of("the array", np.array(x.tolist()) if x.dtype == object else x)
    except (ValueError, TypeError) as error:
        raise Refused(f"cannot take this {type(values).__name__} as rows: {error}") from None


def _is_list_of(values: Any, kind: Any) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(value, kind) for value in values)


def names_an_image(name: str | Path) -> bool:
    return Path(name).suffix.lower() in images.SUFFIXES


def _image_files(origin: str, paths: list[Path]) -> Table:
    return Table.of(origin, ImageFiles(np.array(paths, object)), None, np.array([path.name for path in paths]))
