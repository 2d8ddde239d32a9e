"""NumPy's `.npz`: `x` and `y`, or Keras's `x_train`, `y_train`, `x_test` and `y_test`."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedunlearn.data.settings import Data
from fedunlearn.data.table import Contents, Table
from fedunlearn.errors import Refused


def read_npz(path: Path, data: Data) -> Contents:
    arrays = _arrays(path)
    splits = [suffix for suffix in ("", "_train", "_test") if f"x{suffix}" in arrays]
    if not splits:
        raise Refused(
            f"{path} holds {', '.join(arrays) or 'nothing'}. "
            "Save the arrays as x and y, or as x_train, y_train, x_test and y_test."
        )
    tables = [_table(path, arrays, suffix, data.id_column.lower() or "id") for suffix in splits]
    return Contents(tables[0], tables[-1] if len(splits) > 1 and splits[-1] == "_test" else None)


def _arrays(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            return {name.lower(): file[name] for name in file.files}
    except ValueError as error:
        raise Refused(
            f"cannot read {path}: {error}. Pickle can run code, so it is never loaded: "
            "save numbers, or text as dtype=str."
        ) from None
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise Refused(f"cannot read {path} as an .npz file: {error}.") from None


def _table(path: Path, arrays: dict[str, NDArray[Any]], suffix: str, id_name: str) -> Table:
    x = np.atleast_1d(arrays[f"x{suffix}"])
    y, ids = (_column(path, arrays, name + suffix, len(x)) for name in ("y", id_name))
    if ids is None and suffix == "_train":
        ids = _column(path, arrays, id_name, len(x))
    if ids is None and id_name != "id" and y is not None and suffix != "_test":
        raise Refused(f'{path} has no array "{id_name}", which data.id-column names.')
    origin = f"{path} (x{suffix})" if suffix else str(path)
    return Table.of(origin, x, y, ids)


def _column(path: Path, arrays: dict[str, NDArray[Any]], name: str, rows: int) -> NDArray[Any] | None:
    if name not in arrays:
        return None
    if arrays[name].shape not in ((rows,), (rows, 1)):
        raise Refused(
            f"{path}: {name} has shape {arrays[name].shape}, but needs one value for each of the {rows} rows."
        )
    return arrays[name].reshape(rows)
