"""Looking at data before there is a run: what would be made of it, and the settings that say so."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedunlearn.core.schema import plain
from fedunlearn.data import agreement, files, overview
from fedunlearn.data.client_files import ClientFiles
from fedunlearn.data.overview import Use
from fedunlearn.data.sources import is_separate, open_source, warn_of_unread_files, with_owners
from fedunlearn.errors import Refused
from fedunlearn.settings.data import is_function
from fedunlearn.settings.definition import Settings
from fedunlearn.standalone import roles
from fedunlearn.standalone.table import Columns, Table


@dataclass(frozen=True)
class Inspection:
    rows: int
    files: int
    columns: list[Use]
    settings: dict[str, Any]
    """The `[data]` settings that state what was found. What is in doubt is left for the user to add."""
    problem: str | None
    """Why `train` would refuse the data, if it would."""


def inspect(settings: Settings, home: Path) -> Inspection:
    """Read a source as `train` would, and report on it even where a role is in doubt."""
    settings, source = with_owners(settings), settings.data.source
    if is_function(source):
        raise Refused(f'"{source}" is a function, whose items have no columns to inspect. Name a file or a folder.')
    warn_of_unread_files(settings)
    names: list[str | Path] = list(ClientFiles(settings).listing().values()) if is_separate(settings) else []
    tables = [files.read_as_it_is(name, settings.data).rows for name in names or [source]]
    filled = [table for table in tables if len(table)] or tables
    described = [agreement.describe(t, t.x, settings) for t in filled if isinstance(t.x, Columns)]
    uses = overview.uses(filled[0], agreement.vote(described), settings)
    if len({plain(table.label) for table in filled}) > 1 or any(table.label_in_doubt for table in filled):
        uses = [Use(use.column, overview.IN_DOUBT, "label or input") if use.role == "label" else use for use in uses]
    try:
        open_source(settings, home).survey()
        problem = None
    except Refused as error:
        problem = str(error)
    return Inspection(sum(map(len, tables)), len(tables), uses, _stated(filled, uses, settings), problem)


def _stated(tables: list[Table], uses: list[Use], settings: Settings) -> dict[str, Any]:
    stated = settings.data.model_dump(mode="json", exclude_defaults=True)
    if not tables[0].columns:
        return stated

    def named(role: str, holds: str = "") -> list[str]:
        return [use.column for use in uses if use.role == role and holds in ("", use.holds)]

    ids = [name for name in named(overview.LEFT_OUT, "identifier") if all(_is_id(table, name) for table in tables)]
    ids = ids if len(ids) == 1 and not settings.data.id_column else []
    found = {
        "id-column": "".join(ids),
        "categories": named("input", "category"),
        "text": named("input", "text"),
        "ignore": [use.column for use in uses if use.role == overview.LEFT_OUT and use.holds and use.column not in ids],
    }
    labels = named(overview.LABEL)
    label = labels if len(labels) > 1 else "".join(labels)
    return stated | {"label": label} | {key: value for key, value in found.items() if value}


def _is_id(table: Table, name: str) -> bool:
    cells = table.x.by_name.get(plain(name)) if isinstance(table.x, Columns) else None
    return cells is not None and roles.names_rows(name, cells) and len(cells.unique().drop_null()) == len(cells)
