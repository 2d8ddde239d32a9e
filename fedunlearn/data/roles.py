"""The role of each column of a table: one party's description, and the federation's agreement."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedunlearn.core.schema import Column, Role, Schema, Tokens, listing, plain
from fedunlearn.data import categories, numbers, scaling, text
from fedunlearn.data.columns import no_column, wanted
from fedunlearn.data.table import Columns
from fedunlearn.errors import Refused
from fedunlearn.settings.definition import Settings
from fedunlearn.system.console import logger

SAMPLE = 2000
TEXT_NAMES = ("text", "sentence", "content", "review", "message", "title", "description")
ID_NAME = re.compile(r"(?i:(.*[\W_])?id|index)|.*[a-z](Id|ID)")
PRECEDENCE: tuple[Role, ...] = ("number", "text", "category", "identifier", "empty", "ignored")
"""Among equal votes. A column that is wrongly taken for numbers is refused, so that mistake is never silent."""


def describe(origin: str, x: Columns, settings: Settings) -> Schema:
    """Describe one party's columns, with no classes yet. The shape is the length that its text needs, or 0."""
    data, present = settings.data, x.cells.column_names
    for key in ("features", "text", "categories"):
        for name in getattr(data, key):
            if plain(name) not in x.by_name:
                raise Refused(no_column(origin, name, present, f"data.{key} names"))
    taken = {plain(name) for name in (x.label, data.id_column, data.owner_column) if name}
    names = [n for n in data.text or data.features or present if plain(n) not in taken and wanted(n, data)]
    columns = [_column(name, x.by_name[plain(name)], settings) for name in names]
    prose = [_sample(x.by_name[plain(column.name)]) for column in columns if column.role == "text"]
    return Schema(
        classes=(),
        shape=(text.length_for(text.joined(prose)) if prose and len(x) >= scaling.MIN_ROWS else 0,),
        kind="float",
        columns=columns + [Column(name=n, role="ignored") for n in data.ignore if plain(n) in x.by_name],
        tokens=Tokens(),
    )


def agree(parts: Sequence[tuple[str, Schema]], settings: Settings, report: bool) -> Schema:
    """Agree on the columns, with no classes yet. They are matched by name, in the order that most parties have."""
    tables = [{plain(column.name): column for column in schema.columns} for _, schema in parts]
    usual = Counter(tuple(table) for table in tables).most_common(1)[0][0]
    keys = dict.fromkeys([*usual, *(key for table in tables for key in table)])
    columns = [_vote([table[key] for table in tables if key in table]) for key in keys]
    for name in settings.data.ignore:  # a typo here would train on what the user meant to keep out
        if plain(name) not in keys:
            raise Refused(no_column(parts[0][0], name, [column.name for column in columns], "data.ignore names"))
    columns = [column for column in columns if column.role != "ignored"]
    cells = [column for column in columns if column.role in ("number", "category")]
    as_text = not cells or bool(settings.data.text) or settings.model.reads_text
    used = [column for column in columns if column.role == "text"] if as_text else cells
    if not used:
        raise Refused(
            f"{parts[0][0]} has no column of {'text' if cells else 'numbers, categories or text'} for this model to "
            "learn from. Name the inputs in data.features, or in data.text."
        )
    for (origin, schema), table in zip(parts, tables, strict=True):
        for column in used:
            if plain(column.name) not in table:
                problem = no_column(origin, column.name, [c.name for c in schema.columns], "another client has")
                raise Refused(f"{problem} Add it, or put it in data.ignore.")
    if report:
        _report(columns, used)
    if not as_text:
        return Schema(classes=(), shape=(sum(column.width for column in used),), kind="float", columns=used)
    lengths = [n for _, schema in parts for n in schema.shape[:1] if n > 0]
    length = statistics.median_high(lengths or [text.MAX_TOKENS // 4])
    tokens = Tokens(tokenizer=settings.model.pretrained)
    return Schema(classes=(), shape=(length,), kind="integer", columns=used, tokens=tokens)


def _sample(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return column if len(column) <= SAMPLE else column.take(np.arange(0, len(column), math.ceil(len(column) / SAMPLE)))


def _column(name: str, cells: pa.ChunkedArray, settings: Settings) -> Column:
    role = _role(name, _sample(cells), settings)
    if role == "number" and pa.types.is_floating(cells.type):
        return Column(name=name, role=role, scaling=scaling.measure(cells.to_numpy()))
    return Column(name=name, role=role, width=categories.width_for(len(cells.unique())) if role == "category" else 1)


def _role(name: str, sample: pa.ChunkedArray, settings: Settings) -> Role:
    data = settings.data
    if data.text:
        return "text"
    if plain(name) in map(plain, data.categories):
        return "category"
    is_number = pa.types.is_floating(sample.type)
    values = sample.filter(pc.invert(pc.is_nan(sample))) if is_number else numbers.blanked(sample).drop_null()
    if not len(values):
        return "empty"
    distinct = len(values.unique()) / len(values)
    if not data.features and distinct > 0.5 and ID_NAME.fullmatch(name):
        return "identifier"
    if is_number or numbers.date_like(values) or pc.mean(numbers.numeric(values)).as_py() > 0.8:
        return "number"
    if distinct <= 0.2 and plain(name) not in TEXT_NAMES:
        return "category"
    words = text.word_counts(values.combine_chunks()).mean()
    spaced = pc.mean(pc.match_substring_regex(values, rf"\pL\W*\s\W*\pL|{text.UNSPACED}")).as_py() > 0.5
    named_so = plain(name) == "text" or (plain(name) in TEXT_NAMES and (words >= 3 or distinct > 0.5))
    if named_so or (spaced and words >= 4):
        return "text"
    return "identifier" if not data.features and distinct > 0.8 and len(values) >= scaling.MIN_ROWS else "category"


def _vote(views: list[Column]) -> Column:
    votes = Counter(view.role for view in views)
    role = max((role for role in PRECEDENCE if votes[role]), key=lambda role: (role != "empty", votes[role]))
    same = [view for view in views if view.role == role]
    return Column(
        name=Counter(view.name for view in views).most_common(1)[0][0],
        role=role,
        width=statistics.median_high(view.width for view in same),
        scaling=scaling.combine([view.scaling for view in same if view.scaling]),
    )


def _report(columns: list[Column], used: list[Column]) -> None:
    if unused := [f"{column.name} ({column.role})" for column in columns if column not in used]:
        logger.warning("The model does not see these columns: %s. See data.features and data.text.", listing(unused))
    measured = [column.scaling for column in used if column.role == "number"]
    if measured and not any(measured):
        logger.warning(
            "No client has the %d rows that scaling takes, so numbers are not scaled. Name a public sample in "
            "data.reference.",
            scaling.MIN_ROWS,
        )
