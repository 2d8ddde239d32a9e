"""What a source's columns are used for, as a small table for people to check."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedunlearn.core.schema import Column, plain
from fedunlearn.data import agreement
from fedunlearn.settings.definition import Settings
from fedunlearn.standalone.table import Columns, ImageFiles, Table

MAX_LINES = 40
LABEL, IN_DOUBT, LEFT_OUT = "label", "in doubt", "left out"


@dataclass(frozen=True)
class Use:
    column: str
    role: str
    holds: str = ""


def uses(table: Table, columns: Sequence[Column], settings: Settings) -> list[Use]:
    """List the use of each column of a table, given the roles that were found for all parties."""
    data, x = settings.data, table.x
    used, as_text = agreement.inputs(columns, settings)
    inputs = {column.name for column in used}
    found = {
        plain(c.name): ("input" if c.name in inputs else LEFT_OUT, c.role)
        if not c.in_doubt or (as_text and used)
        else (IN_DOUBT, "category or identifier")
        for c in columns
    }
    if not isinstance(x, Columns):
        found[plain(table.whole or "x")] = (
            "input",
            "images" if isinstance(x, ImageFiles) else f"{x.shape[1:]} {x.dtype}",
        )
    labels = table.label_names or ["y"] * (not table.columns and table.y is not None)
    subject = data.subject_column if table.subjects is not None and table.paths is None else None
    for name, role in (
        (data.owner_column, "client"),
        (data.id_column, "record id"),
        (subject, "subject"),
        *((label, LABEL) for label in labels),
    ):
        found |= {plain(name): (role, "")} if name else {}
    names = {plain(name): name for name in (*(column.name for column in columns), *table.columns)}
    order = dict.fromkeys([*map(plain, table.columns), *found])
    return [Use(names.get(key, key), *found.get(key, (LEFT_OUT, ""))) for key in order]


def lines(found: Sequence[Use]) -> list[str]:
    """Lay the uses out as a table. In a wide one, the inputs past the first few are only counted.

    >>> print(*lines([Use("age", "input", "number"), Use("a\\nb", "label")]), sep="\\n")
    column  role   holds
    age     input  number
    'a\\nb'  label
    """
    more = [use for use in found if use.role == "input"][5:] if len(found) > MAX_LINES else []
    hidden = set(more)
    rows = [("column", "role", "holds")]
    rows += [(printable(use.column), use.role, use.holds) for use in found if use not in hidden]
    rows += [(f"{len(more):,} more", "input", ", ".join(sorted({use.holds for use in more})))] if more else []
    first, second = (max(len(row[part]) for row in rows) for part in (0, 1))
    return [f"{name:{first}}  {role:{second}}  {holds}".rstrip() for name, role, holds in rows]


def printable(name: str) -> str:
    """Escape a user's text where it holds a character that a terminal would act on."""
    return name if name.isprintable() else repr(name)
