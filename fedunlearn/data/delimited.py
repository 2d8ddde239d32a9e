"""CSV and TSV files as people save them: any of four separators, with or without a title and a header."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedunlearn.core.schema import plain
from fedunlearn.data.columns import LABELS, from_arrow
from fedunlearn.data.numbers import MISSING
from fedunlearn.data.table import Contents
from fedunlearn.errors import Refused
from fedunlearn.settings.data import Data

SEPARATORS = "\t;|,"
"""The likeliest to be part of a value is last, and loses a tie."""
SAMPLE_ROWS = 100
MAX_TITLE_ROWS = 5
BLOCK = 1 << 24
"""No row may be longer."""
NUMBER = re.compile(r"[-+−$€£]?[.,]?\d[\d.,]*([eE][-+]?\d+)?%?")


@dataclass(frozen=True)
class Line:
    cells: list[str]
    start: int
    end: int
    """Both count the file's lines, of which a row may fill several."""

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def read_delimited(path: Path, data: Data) -> Contents:
    try:
        with path.open("rb") as file:
            head = file.read(1 << 16)
        seen = [separator for separator in SEPARATORS if separator.encode() in head] or ["\t"]
        separator, lines = max(((s, _sample(path, s)) for s in seen), key=lambda tried: _evenness(tried[1]))
        if not lines:
            raise Refused(f"{path} is empty.")
        first, named = _first_row(lines, data)
        cells = _cells(path, separator, first.end if named else first.start, len(first.cells))
    except UnicodeError:
        raise Refused(f'{path} is not UTF-8 text. Save it as that ("CSV UTF-8" in a spreadsheet).') from None
    except (pa.ArrowInvalid, csv.Error) as error:
        raise Refused(f"cannot read {path}: {error}. Save it as UTF-8 CSV.") from None
    return Contents(from_arrow(str(path), cells.rename_columns(first.cells) if named else cells, data, named))


def _sample(path: Path, separator: str) -> list[Line]:
    """Read the first rows that hold anything."""
    csv.field_size_limit(max(csv.field_size_limit(), BLOCK))
    lines: list[Line] = []
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader, start = csv.reader(file, delimiter=separator), 0
        for cells in reader:
            if any(cell.strip(SEPARATORS + " ") for cell in cells):
                lines.append(Line([cell.strip() for cell in cells], start, reader.line_num))
            if len(lines) == SAMPLE_ROWS:
                break
            start = reader.line_num
    return lines


def _width(lines: list[Line]) -> tuple[int, int]:
    """Find the commonest number of cells, and how many rows have it."""
    return max(Counter(len(line.cells) for line in lines).items(), key=lambda pair: pair[::-1], default=(0, 0))


def _evenness(lines: list[Line]) -> tuple[bool, bool, float]:
    """Score a separator. It is better if it splits most rows alike, and then if it splits the first."""
    width, rows = _width(lines)
    splits = width > 1 and 2 * rows > len(lines)
    return splits, not splits and any(len(line.cells) > 1 for line in lines[:1]), rows / max(1, len(lines))


def _first_row(lines: list[Line], data: Data) -> tuple[Line, bool]:
    """Find the first row below any title, and whether it is a header."""
    width = _width(lines)[0]
    even = [line for line in lines if len(line.cells) == width]
    fullest = max(line.filled for line in even)
    full = next(index for index, line in enumerate(even) if 2 * line.filled > fullest)
    # A title may have as many commas as the header, which then shows itself by having numbers below it.
    full = next((i for i in range(full, min(full + MAX_TITLE_ROWS, len(even))) if _names_numbers(even[i:], data)), full)
    if data.header == "yes" or (data.header == "auto" and _is_header(even[full].cells, even[full + 1 :], data)):
        return even[full], True
    for line in lines:
        if len(line.cells) != width and line.filled > 1 and line.start < even[0].start:
            return line, _is_header(line.cells, [], data)  # no title, so the uneven rows are reported
    titles = [line for line in even[:full] if line.filled == 1 and line.cells[0] and not _numeric(line.cells[0])]
    return next(line for line in even if line not in titles), False


def _is_header(cells: list[str], below: list[Line], data: Data) -> bool:
    """Say whether a row is a header. A header is published in the schema, so that takes evidence."""
    columns = [[line.cells[index] for line in below] for index in range(len(cells))]
    known, counted = _known_names(data), [cell for cell in cells if _numeric(cell)]
    pairs = list(zip(cells, columns, strict=True))
    if any(plain(cell) in known and len(cell) > 1 and cell not in column for cell, column in pairs):
        return True
    if any(_is_prose(cell) and any(map(_is_prose, column)) for cell, column in pairs):
        return False
    for cell, column in pairs:
        values = [value for value in column if plain(value) not in MISSING]
        if values and all(map(_numeric, values)) and not _numeric(cell) and plain(cell) not in MISSING:
            return len(counted) <= len(cells) / 2 or plain(cell) in known or _counts_up(counted)
    if counted:
        return len(counted) > 3 and _counts_up(counted)
    return not any(_is_prose(cell) or (cell and cell in column) for cell, column in pairs)


def _names_numbers(lines: list[Line], data: Data) -> bool:
    """Say whether the first line names the label, holds no number, and has numbers in the line below."""
    cells = lines[0].cells
    named = not _known_names(data).isdisjoint(plain(cell) for cell in cells if len(cell) > 1)
    return named and not any(map(_numeric, cells)) and any(map(_numeric, lines[1].cells if lines[1:] else ()))


def _known_names(data: Data) -> set[str]:
    return {*LABELS, *(plain(name) for name in (data.label, data.id_column) if name and not name.isdigit())}


def _is_prose(cell: str) -> bool:
    return len(cell.split()) > 6


def _counts_up(cells: list[str]) -> bool:
    """Say whether the cells are 0, 1, 2, and so on, as pandas names columns."""
    return cells == [str(number) for number in range(len(cells))]


def _numeric(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell))


def _cells(path: Path, separator: str, skip: int, width: int) -> pa.Table:
    """Read every cell as trimmed text, without the rows that are empty."""
    names, uneven = [str(number + 1) for number in range(width)], []

    def on_uneven(row: pyarrow.csv.InvalidRow) -> str:
        if not row.text.strip(separator + ' \t"'):
            return "skip"
        uneven.append(row)
        return "error"

    with path.open(encoding="utf-8", newline="") as text:
        offset = sum(len(text.readline().encode()) for _ in range(skip))
        if not text.read(1):
            return pa.table({name: pa.array([], pa.large_string()) for name in names})
    try:
        with pa.OSFile(str(path)) as file:
            file.seek(offset)
            table = pyarrow.csv.read_csv(
                file,
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=BLOCK),
                pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True, invalid_row_handler=on_uneven),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
            )
    except pa.ArrowInvalid:
        _check_quotes(path, separator)
        if not uneven:
            raise
        raise Refused(
            f"{path}: row {uneven[0].number - 1} (counting from 0) has {uneven[0].actual_columns} cells, but the table "
            f'has {width} columns. Put quotes round any value that holds "{separator}", and delete any footnotes.'
        ) from None
    if any(b"\n" in bytes(chunk.buffers()[2] or b"") for column in table.columns for chunk in column.chunks):
        _check_quotes(path, separator)
    table = pa.table([pc.utf8_trim_whitespace(column) for column in table.columns], names)
    if pc.all(pc.not_equal(table[0], "")).as_py():
        return table
    return table.filter(reduce(pc.or_, (pc.not_equal(column, "") for column in table.columns)))


def _check_quotes(path: Path, separator: str) -> None:
    """Refuse a quote that is never closed, which Arrow lets swallow the rows after it."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader, line = csv.reader(file, delimiter=separator, strict=True), 0
        try:
            for _ in reader:
                line = reader.line_num
        except csv.Error:
            raise Refused(
                f"{path}: line {line + 1} opens a quote that does not close at the end of its cell. "
                "Close it, and double any quote inside a value."
            ) from None
