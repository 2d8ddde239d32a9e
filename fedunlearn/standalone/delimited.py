"""Tables saved as text, with or without a title and a header. Arrow splits the cells and undoes the quoting."""

import codecs
import csv
import io
from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from . import dialect
from .columns import from_arrow
from .errors import Refused
from .schema import Reading
from .table import Contents

BLOCK = 1 << 24
"""No row may be longer."""


def read_delimited(path: Path, data: Reading) -> Contents:
    """Read a table whose cells are separated by commas, semicolons, bars, tabs or spaces."""
    cells, named = split(path, path.read_bytes(), data)
    return Contents(from_arrow(str(path), cells, data, named))


def split(path: Path, raw: bytes, data: Reading) -> tuple[pa.Table, bool]:
    """Split a file's contents into cells of text, and say whether it has a header."""
    csv.field_size_limit(max(csv.field_size_limit(), BLOCK))
    try:
        return _read(path, raw.removeprefix(codecs.BOM_UTF8), data)
    except UnicodeError:
        raise Refused(f'{path} is not UTF-8 text. Save it as that ("CSV UTF-8" in a spreadsheet).') from None
    except (pa.ArrowInvalid, csv.Error) as error:
        raise Refused(f"cannot read {path}: {error}. Save it as UTF-8 CSV.") from None


def from_rows(path: Path, rows: Iterable[Iterable[object]], data: Reading) -> tuple[pa.Table, bool]:
    """Make a table of rows that are already split into cells, and say whether it has a header."""
    with io.TextIOWrapper(buffer := io.BytesIO(), "utf-8", newline="", write_through=True) as text:
        csv.writer(text).writerows(rows)
        return _table(path, buffer.getvalue(), ",", True, data)


def _read(path: Path, raw: bytes, data: Reading) -> tuple[pa.Table, bool]:
    mark = dialect.separator(_lines(raw), data.separator)
    if mark == " ":
        lines = (" ".join(line.split()) for line in _lines(raw))
        return from_rows(path, csv.reader(lines, delimiter=" ", skipinitialspace=True, strict=True), data)
    unsure = data.quotes == "auto" and mark == "\t" and b'"' in raw
    quoted = data.quotes != "no" and not (unsure and dialect.quotes_are_text(_lines(raw)))
    return _table(path, raw, mark, quoted, data)


def _lines(raw: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(raw), "utf-8", newline="")


def _table(path: Path, raw: bytes, mark: str, quoted: bool, data: Reading) -> tuple[pa.Table, bool]:
    reader = csv.reader(_lines(raw), delimiter=mark, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE)
    rows, spans, start = list[list[str]](), list[tuple[int, int]](), 0
    for row in reader:
        if any(cell.strip(dialect.SEPARATORS + " ") for cell in row):
            rows.append([cell.strip() for cell in row])
            spans.append((start, reader.line_num))
        if len(rows) == dialect.SAMPLE_ROWS:
            break
        start = reader.line_num
    if not rows:
        raise Refused(f"{path} is empty.")
    first, named = dialect.first_row(rows, data)
    offset = sum(len(line.encode()) for line in islice(_lines(raw), spans[first][named]))
    cells = _cells(path, raw, offset, mark, quoted, len(rows[first]))
    return cells.rename_columns(rows[first]) if named else cells, named


def _cells(path: Path, raw: bytes, offset: int, mark: str, quoted: bool, width: int) -> pa.Table:
    """Read every cell from `offset` on as trimmed text, without the rows that are empty."""
    names, uneven = [str(number + 1) for number in range(width)], []

    def on_uneven(row: pyarrow.csv.InvalidRow) -> str:
        if not row.text.strip(mark + ' \t"'):
            return "skip"
        uneven.append(row)
        return "error"

    if offset == len(raw):
        return pa.table({name: pa.array([], pa.large_string()) for name in names})
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(raw)[offset:]),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=BLOCK),
            pyarrow.csv.ParseOptions(
                delimiter=mark, quote_char=quoted and '"', newlines_in_values=True, invalid_row_handler=on_uneven
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
    except pa.ArrowInvalid:
        _check_quotes(path, raw, mark, quoted)
        if not uneven:
            raise
        raise Refused(
            f"{path}: row {uneven[0].number - 1} (counting from 0) has {uneven[0].actual_columns} cells, but the table "
            f"has {width} columns. Put quotes round any value that holds the separator, and delete any footnotes. If "
            "the cells were split wrongly, set data.separator."
        ) from None
    if any(b"\n" in bytes(chunk.buffers()[2] or b"") for column in table.columns for chunk in column.chunks):
        _check_quotes(path, raw, mark, quoted)
    table = pa.table([pc.utf8_trim_whitespace(column) for column in table.columns], names)
    if pc.all(pc.not_equal(table[0], "")).as_py():
        return table
    return table.filter(reduce(pc.or_, (pc.not_equal(column, "") for column in table.columns)))


def _check_quotes(path: Path, raw: bytes, mark: str, quoted: bool) -> None:
    """Refuse a quote that is never closed, which Arrow lets swallow the rows after it."""
    reader, line = csv.reader(_lines(raw), delimiter=mark, quotechar='"' if quoted else None, strict=True), 0
    try:
        for _ in reader:
            line = reader.line_num
    except csv.Error:
        raise Refused(
            f"{path}: line {line + 1} opens a quote that does not close at the end of its cell. Close it, and double "
            'any quote inside a value; or, if quotes are plain text in this file, set data.quotes = "no".'
        ) from None
