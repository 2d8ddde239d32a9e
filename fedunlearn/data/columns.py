"""Sorting named columns, whatever file they came from, into labels, record ids and inputs."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedunlearn.core.schema import listing, plain
from fedunlearn.data import images, numbers
from fedunlearn.data.table import Columns, ImageFiles, Inputs, Table
from fedunlearn.errors import Refused, suggest
from fedunlearn.settings.data import Data

LABELS = ("label", "labels", "target", "class", "y", "outcome")
MAX_NAME_LENGTH = 256
"""The longest label, record id or client id."""


def from_arrow(origin: str, cells: pa.Table, data: Data, named: bool = True) -> Table:
    cells = _named_columns(origin, cells)
    names = {plain(name): name for name in cells.column_names}
    label, lacks = (data.label, "") if data.label else _guess_label(origin, cells, named)
    special: dict[str, NDArray[np.str_]] = {}
    for key, name in {"partition": data.owner_column, "id-column": data.id_column, "label": label}.items():
        if name and plain(name) in names:
            special[key] = _names(origin, name, cells[names[plain(name)]])
        elif name and key != "partition":  # test files and clients' own files have no owner column
            lacks = no_column(origin, name, cells.column_names, f"data.{key} names")
    taken = {plain(name) for name in (label, data.id_column, data.owner_column) if name}
    x = _inputs(origin, cells, taken, data, named)
    x = replace(x, named=named, label=label) if isinstance(x, Columns) else x
    table = Table.of(origin, x, special.get("label"), special.get("id-column"))
    return replace(table, owners=special.get("partition"), lacks=lacks)


def of_texts(texts: NDArray[Any]) -> Columns:
    return Columns(pa.table({"text": pa.array(texts.tolist(), pa.large_string())}), named=False)


def no_column(origin: str, name: str, present: list[str], because: str) -> str:
    return f'{origin} has no column "{name}", which {because}.{suggest(name, present)} It has {listing(present)}.'


def wanted(name: str, data: Data) -> bool:
    """Say whether the settings let a column be an input."""
    only = {plain(other) for other in data.text or data.features}
    return plain(name) not in map(plain, data.ignore) and (not only or plain(name) in only)


def _named_columns(origin: str, cells: pa.Table) -> pa.Table:
    """Drop unnamed columns, which are a spreadsheet's padding or a data frame's index, and refuse repeated names."""
    names = cells.column_names
    kept = [i for i, name in enumerate(names) if not re.fullmatch(r"\s*|Unnamed: \d+|__index_level_\d+__", name)]
    if not kept:
        raise Refused(f"{origin} has no named columns.")
    name, count = Counter(plain(names[index]) for index in kept).most_common(1)[0]
    if count > 1:
        raise Refused(f'{origin} has {count} columns called "{name}". Rename or delete all but one.')
    return cells.select(kept)


def _guess_label(origin: str, cells: pa.Table, named: bool) -> tuple[str, str]:
    """Find the label column, or else say why there is none."""
    names = cells.column_names
    if named:
        found = [name for name in names if plain(name) == "label"] or [n for n in names if plain(n) in LABELS]
        cure = f"Set data.label to one of {listing(names)}."
    else:
        found = [name for name in dict.fromkeys([names[0], names[-1]]) if _class_like(cells[name])]
        cure = 'It has no header, so set data.label to the column\'s number, counting from 1, or data.header to "yes".'
    return (found[0], "") if len(found) == 1 else ("", f"cannot tell which column of {origin} holds the labels. {cure}")


def _class_like(column: pa.ChunkedArray) -> bool:
    values = column.unique()
    few = 1 < len(values) <= max(2, len(column) // 2)
    return few and not any(re.fullmatch(r"-?\d*[.,]\d*[1-9].*|(\S+\s+){4}.*", str(v)) for v in values.to_pylist())


def _names(origin: str, name: str, column: pa.ChunkedArray) -> NDArray[np.str_]:
    try:
        text = pc.utf8_trim_whitespace(column.cast(pa.large_string()))
        coded = text.fill_null("").combine_chunks().dictionary_encode()
    except pa.ArrowException:
        raise Refused(f'{origin}: column "{name}" must hold one number or name a row, not {column.type}.') from None
    if (pc.max(pc.utf8_length(coded.dictionary)).as_py() or 0) > MAX_NAME_LENGTH:
        raise Refused(f'{origin}: column "{name}" holds text of over {MAX_NAME_LENGTH} characters, not labels or ids.')
    values = np.array(pc.utf8_normalize(coded.dictionary, "NFC").to_pylist(), str)
    return np.asarray(values[coded.indices.to_numpy()])


def _inputs(origin: str, cells: pa.Table, taken: set[str], data: Data, named: bool) -> Inputs:
    columns = dict(zip(cells.column_names, cells.columns, strict=True))
    usable = [name for name in columns if plain(name) not in taken and wanted(name, data)]
    whole = [name for name in usable if _nested(columns[name].type)]
    if len(whole) > 1:
        raise Refused(f"{origin} has several columns of images or lists: {listing(whole)}. Name one in data.features.")
    if whole:
        return _whole_rows(origin, whole[0], columns[whole[0]])
    columns = {name: _flat(column) for name, column in columns.items() if not _nested(column.type)}
    if len(usable) == 1 and not data.text and _names_images(files := columns[usable[0]]):
        return ImageFiles(np.array([Path(origin).parent / (name or "") for name in files.to_pylist()], object))
    # In a file to predict for, what looks like the label or has its number may be an input, so that is read as one.
    as_written = {plain(name) for name in (*data.text, *data.categories, data.id_column) if name and named}
    text = {
        name: column
        for name, column in columns.items()
        if column.type == pa.large_string() and plain(name) not in as_written and wanted(name, data)
    }
    return Columns(pa.table(columns | numbers.typed(origin, text, data.decimal)))


def _names_images(column: pa.ChunkedArray) -> bool:
    names = column[: numbers.FIRST_CELLS].to_pylist()
    return bool(names) and all(isinstance(name, str) and name.lower().endswith(images.SUFFIXES) for name in names)


def _nested(kind: pa.DataType) -> bool:
    return bool(pa.types.is_nested(kind) or kind in (pa.binary(), pa.large_binary()))


def _flat(column: pa.ChunkedArray) -> pa.ChunkedArray:
    kind = column.type
    if pa.types.is_date(kind) or pa.types.is_timestamp(kind):
        return numbers.days(column)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return column.cast(pa.float64(), safe=False)
    return column.cast(pa.large_string())


def _whole_rows(origin: str, name: str, column: pa.ChunkedArray) -> Inputs:
    """Read a column that is the whole input: Hugging Face's images, or lists of numbers."""
    if pa.types.is_struct(column.type) and {"bytes", "path"} & set(column.type.names):
        folder = Path(origin).parent
        files = [image and (image.get("bytes") or folder / (image.get("path") or "")) for image in column.to_pylist()]
        return ImageFiles(np.array(files, object))
    if not pa.types.is_nested(column.type):
        return ImageFiles(np.array(column.to_pylist(), object))
    values, shape = column.combine_chunks(), [len(column)]
    while hasattr(values.type, "value_type") and len(lengths := pc.list_value_length(values).unique()) == 1:
        values, shape = values.flatten(), [*shape, lengths[0].as_py()]
    if pa.types.is_nested(values.type) or None in shape:
        raise Refused(f'{origin}: column "{name}" holds neither images nor lists of one length. Put it in data.ignore.')
    return np.asarray(values.to_numpy(zero_copy_only=False).reshape(shape))
