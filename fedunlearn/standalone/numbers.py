"""Telling which columns of text are numbers, and whether a file writes 1,234.5 or 1.234,5."""

import contextlib

import pyarrow as pa
import pyarrow.compute as pc

from .errors import Refused

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", ".")
SYMBOLS = r"[\s\x{a0}\x{202f}'’$€£%]"
FIRST_CELLS = 200
DATES = ("%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y")
DATE_LIKE = (
    r"^(\d{1,4}[-/.]\d\d?[-/.]\d{4}|\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[- ][A-Za-z]+[- ]\d{4}|[A-Za-z]+ \d\d?, \d{4})$"
)


def _pattern(point: str, group: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{group}]\d{{3}})+)"
    return rf"(?i)^[-+]?(({whole}([{point}]\d*)?|[{point}]\d+)(e[-+]?\d+)?|inf|infinity)$"


PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def typed(origin: str, columns: dict[str, pa.ChunkedArray], decimal: str) -> dict[str, pa.ChunkedArray]:
    """Convert each column that holds only numbers or only dates to float64. A missing number is null."""
    simple = {name: values for name, column in columns.items() if (values := _cast(column)) is not None}
    rest = {
        name: _stripped(column) for name, column in columns.items() if name not in simple and _starts_numeric(column)
    }
    marks = {name: _marks(column) for name, column in rest.items()}
    needs_comma = any(fits == {","} for fits in marks.values())
    unsure = [name for name in rest if len(marks[name]) == 2 and _holds(rest[name], "[.,]")]
    if decimal == "," or needs_comma or unsure:  # then 1.234 may be a thousand and more
        for name in [name for name in simple if _holds(columns[name], r"\.")]:
            rest[name] = _stripped(columns[name])
            marks[name] = _marks(rest[name])
    if decimal == "auto":
        shown = {mark for fits in marks.values() if len(fits) == 1 for mark in fits}
        if len(shown) != 1 and (unsure := [name for name in unsure if _holds(rest[name], ",")]):
            raise Refused(
                f'{origin}: column "{unsure[0]}" holds numbers like 1,234, whose comma may mark decimals or thousands. '
                'Set data.decimal to "," or ".", whichever marks decimals.'
            )
        decimal = "," if shown == {","} else "."
    read = {name: _read(rest[name], decimal if decimal in fits else min(fits)) for name, fits in marks.items() if fits}
    dated = {
        name: _dates(blanked(column)) for name, column in columns.items() if name not in simple and date_like(column)
    }
    return columns | simple | read | dated


def date_like(column: pa.ChunkedArray) -> bool:
    return bool((pc.mean(pc.match_substring_regex(blanked(column[:FIRST_CELLS]), DATE_LIKE)).as_py() or 0) > 0.8)


def numeric(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Say for each cell of text whether it is a number, with null where it is missing."""
    bare = _stripped(column)
    return pc.or_(*(pc.match_substring_regex(bare, pattern) for pattern in PATTERNS.values()))


def blanked(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.if_else(pc.is_in(pc.ascii_lower(column), pa.array(MISSING)), None, column)


def days(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert dates and times to days since 1970."""
    return pc.divide(column.cast(pa.timestamp("ms"), safe=False).cast(pa.int64()).cast(pa.float64()), 86_400_000.0)


def _cast(column: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Cast a column, which is much faster than a pattern. A failed cast is slow, so the first cells go first."""
    for read in (
        lambda cells: cells.cast(pa.float64()),
        lambda cells: blanked(cells).cast(pa.float64()),
        lambda cells: days(blanked(cells).cast(pa.timestamp("us"))),
        lambda cells: days(blanked(cells).cast(pa.timestamp("us", "UTC"))),
    ):
        with contextlib.suppress(pa.ArrowInvalid):
            read(column[:FIRST_CELLS])
            return read(column)
    return None


def _dates(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert dates to days where one order of day and month fits every cell, and else leave them as they were."""
    readings = []
    for form in DATES:
        with contextlib.suppress(pa.ArrowInvalid):
            pc.strptime(column[:FIRST_CELLS], form, "s")
            readings.append(pc.strptime(column, form, "s"))
    return days(readings[0]) if readings and all(other.equals(readings[0]) for other in readings) else column


def _starts_numeric(column: pa.ChunkedArray) -> bool:
    return bool(pc.all(numeric(column[:FIRST_CELLS]), min_count=0).as_py())


def _stripped(column: pa.ChunkedArray) -> pa.ChunkedArray:
    column = blanked(column)
    if _holds(column, r"[^-0-9.,]"):
        return pc.replace_substring(pc.replace_substring_regex(column, SYMBOLS, ""), "−", "-")
    return column


def _holds(column: pa.ChunkedArray, pattern: str) -> bool:
    return any(pc.any(pc.match_substring_regex(cells, pattern)).as_py() for cells in (column[:FIRST_CELLS], column))


def _marks(column: pa.ChunkedArray) -> set[str]:
    """Find the decimal marks under which every cell is a number."""
    return {
        mark
        for mark, pattern in PATTERNS.items()
        if all(
            pc.all(pc.match_substring_regex(c, pattern), min_count=0).as_py() for c in (column[:FIRST_CELLS], column)
        )
    }


def _read(column: pa.ChunkedArray, decimal: str) -> pa.ChunkedArray:
    ungrouped = pc.replace_substring(column, "," if decimal == "." else ".", "")
    return pc.replace_substring(ungrouped, ",", ".").cast(pa.float64())
