"""Sorting named columns, whatever file they came from, into labels, record ids and inputs."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from . import arrow_types, numbers, roles
from .errors import Refused, suggest
from .label_lists import SEPARATOR, label_names
from .schema import Reading, listing, plain
from .table import Columns, ImageFiles, Table

MAX_NAME_LENGTH = 256
"""The longest label, record id or client id."""


def from_arrow(origin: str, cells: pa.Table, data: Reading, named: bool = True) -> Table:
    """Sort a table's columns into labels, record ids, subjects, owners and inputs."""
    cells = _named_columns(origin, cells)
    cells = pa.table(list(map(arrow_types.readable, cells.columns)), cells.column_names)
    names = {plain(name): name for name in cells.column_names}
    label, doubt = (data.label, "") if data.label else roles.label(origin, cells, named) if data.labelled else ("", "")
    special, lacks = dict[str, NDArray[np.str_]](), "" if label else doubt
    stated = {"partition": data.owner_column, "id-column": data.id_column, "subject-column": data.subject_column}
    for key, name in stated.items():
        if name and plain(name) in names:
            special[key] = _names(origin, name, cells[names[plain(name)]])
        elif name and key != "partition":  # test files and clients' own files have no owner column
            lacks = no_column(origin, name, cells.column_names, f"data.{key} names")
    labels = [label] if plain(label) in names else label_names(label)
    if absent := [name for name in labels if plain(name) not in names]:
        lacks = no_column(origin, absent[0], cells.column_names, "data.label names")
    y = _targets(origin, {name: cells[names[plain(name)]] for name in labels}) if labels and not absent else None
    taken = {plain(name) for name in (*labels, data.id_column, data.owner_column) if name}
    usable = [name for name in cells.column_names if plain(name) not in taken and wanted(name, data)]
    whole, rivals = _whole_input(origin, cells, usable, data)
    x = arrow_types.whole_rows(origin, whole, cells[whole]) if whole else _typed(origin, cells, usable, data, named)
    table = Table.of(origin, x, y, special.get("id-column"))
    table = replace(table, owners=special.get("partition"), columns=tuple(cells.column_names), whole=whole)
    table = replace(table, subjects=special.get("subject-column"), lacks=lacks, label_names=tuple(labels))
    return replace(table, doubt=doubt or rivals, label_in_doubt=bool(doubt), decimal=data.decimal)


def of_texts(texts: NDArray[Any]) -> Columns:
    return Columns(pa.table({"text": pa.array(texts.tolist(), pa.large_string())}), named=False)


def no_column(origin: str, name: str, present: list[str], because: str) -> str:
    return f'{origin} has no column "{name}", which {because}.{suggest(name, present)} It has {listing(present)}.'


def wanted(name: str, data: Reading) -> bool:
    """Say whether the settings let a column be an input."""
    only = {plain(other) for other in data.text or data.features}
    kept_out = filter(None, (*data.ignore, data.subject_column))
    return plain(name) not in map(plain, kept_out) and (not only or plain(name) in only)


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


def _names(origin: str, name: str, column: pa.ChunkedArray) -> NDArray[np.str_]:
    try:
        text = pc.utf8_trim_whitespace(arrow_types.as_text(column))
        coded = text.fill_null("").combine_chunks().dictionary_encode()
    except pa.ArrowException:
        raise Refused(f'{origin}: column "{name}" must hold one number or name a row, not {column.type}.') from None
    if (pc.max(pc.utf8_length(coded.dictionary)).as_py() or 0) > MAX_NAME_LENGTH:
        raise Refused(f'{origin}: column "{name}" holds text of over {MAX_NAME_LENGTH} characters, not labels or ids.')
    values = np.array(pc.utf8_normalize(coded.dictionary, "NFC").to_pylist(), str)
    return np.asarray(values[coded.indices.to_numpy()])


def _targets(origin: str, columns: dict[str, pa.ChunkedArray]) -> NDArray[Any]:
    """Read label columns: one of names, numbers, images or lists, or several of names or numbers."""
    (name, column), *others = columns.items()
    if others:
        return np.stack([_names(origin, *pair) for pair in columns.items()], 1)
    if not arrow_types.holds_rows(column, or_file_names=True):
        return _names(origin, name, column)
    if (item := getattr(column.type, "value_type", None)) is not None and not pa.types.is_nested(item):
        numeric = pa.types.is_integer(item) or pa.types.is_floating(item) or pa.types.is_boolean(item)
        if not numeric or len(pc.list_value_length(column).unique()) > 1:  # the row's own labels, not one flag for each
            return _names(origin, name, pc.binary_join(column.cast(pa.list_(pa.string())), SEPARATOR))
    rows = arrow_types.whole_rows(origin, name, column)
    return rows.files if isinstance(rows, ImageFiles) else np.asarray(rows)


def _whole_input(origin: str, cells: pa.Table, usable: list[str], data: Reading) -> tuple[str, str]:
    """Find the column of images or lists that is the whole input, if one is, and say what is in doubt about it."""
    only = len(usable) == 1 and not data.text
    whole = [name for name in usable if arrow_types.holds_rows(cells[name], or_file_names=only)]
    if len(whole) > 1:
        raise Refused(f"{origin} has several columns of images or lists: {listing(whole)}. Name one in data.features.")
    others = [name for name in usable if name not in whole and not roles.names_rows(name, cells[name])]
    if not whole or not others or arrow_types.is_image_struct(cells[whole[0]].type):
        return "".join(whole), ""
    return whole[0], (
        f'{origin}: column "{whole[0]}" holds images or lists, which a model cannot take along with {listing(others)}. '
        "Name it in data.features to learn from it alone, or in data.ignore to learn from the others."
    )


def _typed(origin: str, cells: pa.Table, usable: list[str], data: Reading, named: bool) -> Columns:
    unread = tuple(n for n in cells.column_names if arrow_types.is_nested(cells[n].type) and n not in usable)
    columns = {name: arrow_types.flat(cells[name]) for name in cells.column_names if name not in unread}
    # In a file to predict for, what looks like the label or has its number may be an input, so that is read as one.
    as_written = {plain(name) for name in (*data.text, *data.categories, data.id_column) if name and named}
    text = {
        name: column
        for name, column in columns.items()
        if column.type == pa.large_string() and plain(name) not in as_written and wanted(name, data)
    }
    return Columns(pa.table(columns | numbers.typed(origin, text, data.decimal)), named, unread)
