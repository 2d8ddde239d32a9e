"""Spreadsheets: Excel's formats and OpenDocument's."""

from pathlib import Path

from .columns import from_arrow
from .delimited import from_rows
from .errors import Refused, suggest
from .schema import Reading, listing
from .table import Contents

SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")


def read_excel(path: Path, data: Reading) -> Contents:
    """Read the sheet that `data.sheet` names, or else the only one that holds anything."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            names = book.sheet_names
            if data.sheet and data.sheet not in names:
                hint = f"{suggest(data.sheet, names)} It has {listing(names)}."
                raise Refused(f'{path} has no sheet "{data.sheet}", which data.sheet names.{hint}')
            wanted = (book.get_sheet_by_name(n, load_merged_cells=False) for n in names if data.sheet in (None, n))
            sheets = [sheet for sheet in wanted if sheet.start is not None]
    except CalamineError as error:
        raise Refused(f"cannot read {path} as a spreadsheet: {error}.") from None
    if len(sheets) > 1:
        raise Refused(
            f"{path} has several sheets: {listing([sheet.name for sheet in sheets])}. Name one in data.sheet."
        )
    cells, named = from_rows(path, (map(_text, row) for sheet in sheets for row in sheet.iter_rows()), data)
    return Contents(from_arrow(str(path), cells, data, named))


def _text(cell: object) -> str:
    """Write a cell as text. A number never gets three decimals, which `data.decimal` could turn into thousands.

    >>> _text(7.0), _text(1.234), _text(0.5), _text("007")
    ('7', '1.2340', '0.5', '007')
    """
    if not isinstance(cell, float):
        return str(cell)
    return f"{cell:.0f}" if cell.is_integer() else f"{cell}0" if repr(cell)[-4:-3] == "." else repr(cell)
