"""A table's input columns: one party's description of them, and the federation's agreement."""

import statistics
from collections import Counter
from collections.abc import Sequence

import pyarrow as pa

from fedunlearn.core.schema import ROLES_VERSION, Column, Role, Schema, Tokens, listing, plain
from fedunlearn.data import scaling
from fedunlearn.errors import Refused
from fedunlearn.settings.definition import Settings
from fedunlearn.standalone import categories, roles, text
from fedunlearn.standalone.columns import no_column, wanted
from fedunlearn.standalone.table import Columns, Table
from fedunlearn.system.console import logger

PRECEDENCE: tuple[Role, ...] = ("number", "text", "category", "identifier", "empty", "ignored")
"""Among equal votes. A column that is wrongly taken for numbers is refused, so that mistake is never silent."""


def describe(table: Table, x: Columns, settings: Settings) -> Schema:
    """Describe one party's columns, with no classes yet. The shape is the length that its text needs, or 0."""
    data, present = settings.data, x.cells.column_names
    for key in ("features", "text", "categories"):
        for name in getattr(data, key):
            if plain(name) not in x.by_name:
                raise Refused(no_column(table.origin, name, present, f"data.{key} names"))
    taken = {plain(name) for name in (*table.label_names, data.id_column, data.owner_column) if name}
    names = [n for n in data.text or data.features or present if plain(n) not in taken and wanted(n, data)]
    columns = [_column(name, x.by_name[plain(name)], settings) for name in names]
    prose = [roles.sample(x.by_name[plain(column.name)]) for column in columns if column.role == "text"]
    ignored = [Column(name=n, role="ignored") for n in data.ignore if plain(n) in {*x.by_name, *map(plain, x.unread)}]
    return Schema(
        classes=(),
        shape=(text.length_for(text.joined(prose)) if prose and len(x) >= scaling.MIN_ROWS else 0,),
        kind="float",
        columns=columns + ignored,
        tokens=Tokens(),
    )


def vote(descriptions: Sequence[Schema]) -> list[Column]:
    """Give each column the role that most parties find. They are matched by name, in the order that most have."""
    tables = [{plain(column.name): column for column in schema.columns} for schema in descriptions]
    usual = statistics.mode(tuple(table) for table in tables) if tables else ()
    keys = dict.fromkeys([*usual, *(key for table in tables for key in table)])
    return [_vote([table[key] for table in tables if key in table]) for key in keys]


def inputs(columns: Sequence[Column], settings: Settings) -> tuple[list[Column], bool]:
    """Choose the columns that the model receives, and say whether they are text."""
    columns = [column for column in columns if wanted(column.name, settings.data)]
    cells = [column for column in columns if column.role in ("number", "category")]
    as_text = not cells or bool(settings.data.text) or settings.model.reads_text
    return [column for column in columns if column.role == "text"] if as_text else cells, as_text


def agree(parts: Sequence[tuple[str, Schema]], settings: Settings, starting: bool) -> Schema:
    """Agree on the columns, with no classes yet. When `starting` a run, a role that is in doubt is refused."""
    columns, first = vote([schema for _, schema in parts]), parts[0][0]
    for name in settings.data.ignore:  # a typo here would train on what the user meant to keep out
        if plain(name) not in {plain(column.name) for column in columns}:
            raise Refused(no_column(first, name, [column.name for column in columns], "data.ignore names"))
    used, as_text = inputs(columns, settings)
    if starting and not (as_text and used) and (unsure := [column.name for column in columns if column.in_doubt]):
        raise Refused(
            f"cannot tell whether these columns of {first} are inputs or name people or records: {listing(unsure)}. "
            "Put each in data.categories or in data.ignore, or list the inputs in data.features."
        )
    if not used:
        found = listing([f"{column.name} ({column.role})" for column in columns]) or "only the label"
        raise Refused(
            f"{first} has no column of {'text' if settings.model.reads_text else 'numbers, categories or text'} for "
            f"this model to learn from. It has {found}. Name the inputs in data.features, or in data.text."
        )
    for origin, schema in parts:
        own = {plain(column.name): column.name for column in schema.columns}
        if lacking := [column.name for column in used if plain(column.name) not in own]:
            problem = no_column(origin, lacking[0], list(own.values()), "another client has")
            raise Refused(f"{problem} Add it, or put it in data.ignore.")
    if starting:
        _report(columns, used)
    used = [column.model_copy(update={"in_doubt": False}) for column in used]
    agreed = Schema(classes=(), shape=(), kind="float", columns=used, roles_version=ROLES_VERSION)
    if not as_text:
        return agreed.model_copy(update={"shape": (sum(column.width for column in used),)})
    lengths = [n for _, schema in parts for n in schema.shape[:1] if n > 0]
    length, tokens = (
        statistics.median_high(lengths or [text.MAX_TOKENS // 4]),
        Tokens(tokenizer=settings.model.pretrained),
    )
    return agreed.model_copy(update={"shape": (length,), "kind": "integer", "tokens": tokens})


def keeping_roles(settings: Settings, schema: Schema) -> Settings:
    """Give the settings by which a run's data is described again. Roles found by earlier rules are stated in them."""
    if schema.roles_version == ROLES_VERSION or not schema.columns:
        return settings
    names = tuple(column.name for column in schema.columns)
    coded = tuple(column.name for column in schema.columns if column.role == "category")
    stated = {"text": names} if schema.tokens else {"features": names, "categories": coded}
    return settings.model_copy(update={"data": settings.data.model_copy(update=stated)})


def _column(name: str, cells: pa.ChunkedArray, settings: Settings) -> Column:
    role, in_doubt = roles.role(name, cells, settings.data)
    if role == "number" and pa.types.is_floating(cells.type):
        return Column(name=name, role=role, scaling=scaling.measure(cells.to_numpy()))
    width = categories.width_for(len(cells.unique())) if role == "category" else 1
    return Column(name=name, role=role, width=width, in_doubt=in_doubt)


def _vote(views: list[Column]) -> Column:
    votes = Counter(view.role for view in views)
    role = max((role for role in PRECEDENCE if votes[role]), key=lambda role: (role != "empty", votes[role]))
    same = [view for view in views if view.role == role]
    return Column(
        name=statistics.mode(view.name for view in views),
        role=role,
        width=statistics.median_high(view.width for view in same),
        scaling=scaling.combine([view.scaling for view in same if view.scaling]),
        in_doubt=2 * sum(view.in_doubt for view in same) >= len(same),
    )


def _report(columns: list[Column], used: list[Column]) -> None:
    if unused := [f"{c.name} ({c.role})" for c in columns if c not in used and c.role != "ignored"]:
        logger.warning("The model does not see these columns: %s. See data.features and data.text.", listing(unused))
    measured = [column.scaling for column in used if column.role == "number"]
    if measured and not any(measured):
        logger.warning(
            "No client has the %d rows that scaling takes, so numbers are not scaled. Name a public sample in "
            "data.reference.",
            scaling.MIN_ROWS,
        )
