"""NumPy's `.npz`: `x` and `y`, Keras's `x_train` and `y_train`, or MedMNIST's `train_images` and `train_labels`."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from . import resources
from .columns import of_texts
from .errors import Refused
from .schema import Reading
from .table import Contents, Table

MEDMNIST = {
    f"{split}_{theirs}": f"{ours}_{split}"
    for split in ("train", "test")
    for theirs, ours in (("images", "x"), ("labels", "y"))
}


def read_npz(path: Path, data: Reading) -> Contents:
    with _refusing(path), path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
        unpacked = sum(part.file_size for part in cast(zipfile.ZipFile, file.zip).infolist())
        resources.require_memory(unpacked, f"unpacking {path}", resources.SPLIT_IT)
        arrays = {name.lower(): file[name] for name in file.files}
    if arrays.keys().isdisjoint(("x", "x_train", "x_test")):
        arrays = {MEDMNIST.get(name, name): values for name, values in arrays.items()}
    splits = [suffix for suffix in ("", "_train", "_test") if f"x{suffix}" in arrays]
    if not splits:
        raise Refused(
            f"{path} holds {', '.join(arrays) or 'nothing'}. "
            "Save the arrays as x and y, or as x_train, y_train, x_test and y_test, or under MedMNIST's names."
        )
    tables = [_table(path, arrays, suffix, data) for suffix in splits]
    return Contents(tables[0], tables[-1] if len(splits) > 1 and splits[-1] == "_test" else None)


def read_npy(path: Path, data: Reading) -> Contents:
    """Read inputs alone, to predict for."""
    with _refusing(path), path.open("rb") as stream:
        return Contents(_table(path, {"x": np.lib.format.read_array(stream, allow_pickle=False)}, "", data))


@contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise Refused(
            f"cannot read {path}: {error}. Pickle can run code, so it is never loaded: "
            "save numbers, or text as dtype=str."
        ) from None
    except (OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise Refused(f"cannot read {path} as an {path.suffix} file: {error}.") from None


def _table(path: Path, arrays: dict[str, NDArray[Any]], suffix: str, data: Reading) -> Table:
    x = np.atleast_1d(arrays[f"x{suffix}"])
    rows = len(x)

    def column(name: str, arrays_too: bool = False) -> NDArray[Any] | None:
        if suffix != "_train" or name + suffix in arrays:  # or else the training rows have the plain name's
            name += suffix
        values = arrays.get(name)
        if values is not None and arrays_too and values.shape[:1] == (rows,) and values.shape[1:] not in ((), (1,)):
            return values
        if values is not None and values.shape not in ((rows,), (rows, 1)):
            raise Refused(f"{path}: {name} has shape {values.shape}, but needs one value for each of the {rows} rows.")
        return None if values is None else values.reshape(rows)

    id_name = (data.id_column or "id").lower()
    ids, owners = column(id_name), column(data.owner_column.lower()) if data.owner_column else None
    inputs = of_texts(x.astype(str)) if x.ndim == 1 and x.dtype.kind in "US" else x
    table = Table.of(f"{path} (x{suffix})" if suffix else str(path), inputs, column("y", arrays_too=True), ids)
    if ids is None and id_name != "id" and suffix != "_test":
        table = replace(table, lacks=f'{path} has no array "{data.id_column}", which data.id-column names.')
    subjects = column(data.subject_column.lower()) if data.subject_column else None
    if subjects is None and data.subject_column and suffix != "_test":
        table = replace(table, lacks=f'{path} has no array "{data.subject_column}", which data.subject-column names.')
    owners, subjects = (None if names is None else names.astype(str) for names in (owners, subjects))
    return replace(table, owners=owners, subjects=subjects)
