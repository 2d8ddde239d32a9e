"""Finding a text table's separator, its quoting and its first row, where the settings do not state them."""

import csv
import re
import statistics
from collections.abc import Iterable, Sequence
from itertools import dropwhile, islice
from pathlib import Path

from .label_lists import label_names
from .numbers import MISSING
from .roles import LABELS
from .schema import Reading, plain

SEPARATORS = "\t;|,"
"""The likeliest to be part of a value is last, and loses a tie."""
SAMPLE_ROWS, MAX_TITLE_ROWS = 100, 5
NUMBER = re.compile(r"[-+−$€£]?[.,]?\d[\d.,]*([eE][-+]?\d+)?%?")
SPACED = re.compile(r"([^,;|\t]|(?<=\d),(?=\d+(\s|$)))*")
"""A line with no separator but spaces. It may have decimal commas."""
QUOTED_TABS = re.compile(r'(?:(?:"(?:[^"]|"")*+"|(?!")[^\t]*+)\t)*+')
"""Cells that each end in a tab, and that either are enclosed in quotes or do not start with one."""


def separator(text: Iterable[str], stated: str = "auto") -> str:
    """Find the separator under which Python's reader gives most rows the same number of cells."""
    if stated != "auto":
        return {"tab": "\t", "space": " "}.get(stated, stated)
    lines = list(islice(filter(str.strip, text), 10 * SAMPLE_ROWS))  # a row may fill several
    spaced = [cells for line in lines[:SAMPLE_ROWS] if SPACED.fullmatch(line) and len(cells := line.split()) > 1]
    if 2 * sum(3 * sum(map(_numeric, cells)) >= len(cells) for cells in spaced) > len(lines[:SAMPLE_ROWS]):
        return " "
    seen = [mark for mark in SEPARATORS if any(mark in line for line in lines)] or ["\t"]
    return max(seen, key=lambda mark: _evenness(lines, mark)) if seen[1:] else seen[0]


def is_table(path: Path) -> bool:
    """Say whether a text file starts with rows of several cells each, as notes do not."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = [line.strip(" ") for line in file.read(100_000).splitlines() if line.strip()]
    return len(lines) > 1 and _evenness(lines, separator(lines)) > 2 / 3


def quotes_are_text(text: Iterable[str]) -> bool:
    """Say whether each line of a tab-separated file is a whole row, and some line is none if quotes enclose cells."""
    tabs, broken = set(), False
    for line in dropwhile(lambda line: "\t" not in line, filter(str.strip, text)):
        tabs.add(line.count("\t"))
        broken = broken or ('"' in line and not QUOTED_TABS.fullmatch(line.rstrip("\r\n") + "\t"))
    return broken and len(tabs) == 1


def first_row(rows: Sequence[list[str]], data: Reading) -> tuple[int, bool]:
    """Find the first row below any title, and say whether it is a header."""
    usual, filled = _width(rows), [sum(map(bool, row)) for row in rows]
    even = [index for index, row in enumerate(rows) if len(row) == usual]
    full = [index for index in even if 2 * filled[index] > max(filled[other] for other in even)]
    for index in full[:MAX_TITLE_ROWS] if data.header != "no" else ():
        row, below = rows[index], [rows[other] for other in even if other > index]
        named = any(plain(cell) in _label_names(data) and cell not in column for cell, *column in _columns(row, below))
        # A title may be as wide as the header, which then shows itself by having numbers below it.
        if named and (index == full[0] or (not any(map(_numeric, row)) and below and any(map(_numeric, below[0])))):
            return index, True
    below = [rows[other] for other in even if other > full[0]]
    if data.header == "yes" or (data.header == "auto" and _holds_names(rows[full[0]], below)):
        return full[0], True
    titles = (filled[i] == 1 and (i not in even or (row[0] and not _numeric(row[0]))) for i, row in enumerate(rows))
    first = next(index for index, title in enumerate(titles) if not title or index == full[0])
    return first, first not in even and _holds_names(rows[first], [])


def _holds_names(row: list[str], below: list[list[str]]) -> bool:
    """Say whether a row that does not name the label is a header all the same, as in a file to predict for."""
    numbers, unlike = list(filter(_numeric, row)), False
    for cell, *column in _columns(row, below):
        values = [value for value in column if plain(value) not in MISSING]
        if values and all(map(_numeric, values)):
            unlike |= not _numeric(cell) and plain(cell) not in MISSING
        elif len(cell.split()) > 6:
            return False
    if numbers == list(map(str, range(len(numbers)))) and (unlike or len(numbers) > 3):  # as pandas names columns
        return True
    if unlike or numbers:
        return unlike and 2 * len(numbers) <= len(row)
    return not any(cell and cell in column for cell, *column in _columns(row, below))


def _evenness(lines: Sequence[str], mark: str) -> float:
    rows = list(islice(csv.reader(lines, delimiter=mark, skipinitialspace=mark == " "), SAMPLE_ROWS))
    usual = _width(rows)
    return sum(len(row) == usual > 1 for row in rows) / len(rows)


def _width(rows: Sequence[list[str]]) -> int:
    return max(statistics.multimode(map(len, rows)))


def _columns(row: list[str], below: list[list[str]]) -> list[tuple[str, ...]]:
    return list(zip(row, *below, strict=True))


def _label_names(data: Reading) -> set[str]:
    """List the names that show a row to be the header. A digit or a single letter could as well be a value."""
    names = (*LABELS, *(plain(name) for name in (data.label, *label_names(data.label), data.id_column) if name))
    return {name for name in names if len(name) > 1 and not name.isdigit()}


def _numeric(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell))
