"""Who each row is about."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedunlearn.core import keyed_ids, seeding
from fedunlearn.core.omitted import RowNames
from fedunlearn.core.schema import plain
from fedunlearn.errors import Refused
from fedunlearn.settings.data import Data
from fedunlearn.standalone.numbers import MISSING
from fedunlearn.standalone.table import Table

SUBJECT, CLASS = "{subject}", "{class}"
PATTERNS = f'In an image folder it is a pattern for paths, such as "{CLASS}/{SUBJECT}_*" or "{SUBJECT}/{CLASS}/*".'
MAX_STARS = 4


def folder_levels(data: Data) -> int:
    """Count the folders that `data.subject-column` puts above an image, where it is a pattern for paths."""
    return data.subject_column.count("/") if data.subject_column and SUBJECT in data.subject_column else 0


def from_paths(table: Table, data: Data) -> Table:
    """Find the class and the subject of a folder's images in their paths, as `data.subject-column` lays them out."""
    pattern = data.subject_column
    if not pattern or table.paths is None or table.lacks:
        return table
    if pattern.count(SUBJECT) != 1 or pattern.split("/")[:-1].count(CLASS) != 1 or pattern.count("*") > MAX_STARS:
        return replace(table, lacks=f"{table.origin} has no columns for data.subject-column to name. {PATTERNS}")
    if re.search(r"\*\{subject\}|\{subject\}\*", pattern):
        return replace(table, lacks=f'data.subject-column must say where {SUBJECT} starts and ends, not with "*".')
    parts = {SUBJECT: "(?P<subject>[^/]+?)", CLASS: "(?P<label>[^/]+)", "*": "[^/]*?"}
    pieces = re.split(r"(\{subject\}|(?<![^/])\{class\}(?=/)|\*)", pattern)
    form = re.compile("".join(parts.get(piece) or re.escape(piece) for piece in pieces), re.IGNORECASE)
    matches = [form.fullmatch(path) for path in table.paths.tolist()]
    if None in matches:
        path = table.paths[matches.index(None)]
        return replace(table, lacks=f'{table.origin}: {path} does not fit data.subject-column, which is "{pattern}".')
    subjects, y = (np.array([match[part] for match in matches if match], str) for part in ("subject", "label"))
    return replace(table, subjects=subjects, y=y)


def checked(table: Table, data: Data) -> Table:
    """Refuse rows to train on of which nobody could say whom they are about. No message quotes a subject."""
    if not data.subject_column or not len(table):
        return table
    if plain(data.subject_column) == plain(data.owner_column or ""):
        raise Refused(
            "data.subject-column and data.partition name the same column, but clients' ids are no secret. Leave out "
            "data.subject-column, and forget a person with --client."
        )
    if plain(data.subject_column) in map(plain, (*table.label_names, *data.features, *data.text, *data.categories)):
        raise Refused(f'"{data.subject_column}" is data.subject-column, so it cannot be the label or an input.')
    if table.subjects is None:
        raise Refused(f'{table.origin} has no "{data.subject_column}", which data.subject-column names.')
    written, spelt, which = _distinct(table.subjects, data)
    if (blank := np.array([plain(name) in MISSING for name in written])[which]).any():
        raise Refused(
            f'{table.origin}: row {blank.argmax()} (counting from 0) has no "{data.subject_column}", so it could '
            "never be forgotten with its person. Give it one, or delete the row."
        )
    if data.subject_ids != "auto" or table.doubt or len(set(spelt)) == len(spelt):
        return table
    first = {name: position for position, name in reversed(list(enumerate(spelt)))}
    second = next(position for position, name in enumerate(spelt) if first[name] != position)
    rows = " and ".join(str((which == position).argmax()) for position in (first[spelt[second]], second))
    doubt = (
        f'{table.origin}: in rows {rows} (counting from 0), "{data.subject_column}" differs only in letter case, '
        'spacing or leading zeros. Set data.subject-ids to "loose" if such ids are one person, or to "exact" if not.'
    )
    return replace(table, doubt=doubt)


def keys(table: Table, data: Data) -> seeding.Keys | None:
    """Give a number for each row's subject, which is the same at every client."""
    if table.subjects is None:
        return None
    _, spelt, which = _distinct(table.subjects, data)
    return seeding.keys_for(spelt)[which]


def named(table: Table, names: RowNames, data: Data, by_record: bool = True) -> NDArray[np.bool_]:
    """Mark the rows that `names` names, as the file now is."""
    records = seeding.keys_for(table.ids.tolist()) if by_record and names.has("record") else None
    return names.mark(len(table), records, keys(table, data) if names.has("subject") else None)


def without(table: Table, names: RowNames, data: Data) -> Table:
    """Take the named rows out of rows that are not trained on. Their row numbers are not those that requests mean."""
    return table.only(~named(table, names, data, by_record=not table.numbered))


def _distinct(subjects: NDArray[np.str_], data: Data) -> tuple[list[str], list[str], NDArray[np.int32]]:
    """List the subjects as they are written and as they are compared, and which of them each row has."""
    coded = pa.array(subjects.tolist(), pa.large_string()).dictionary_encode()
    written = coded.dictionary.to_pylist()
    spelt = [keyed_ids.spelling(name, data.subject_ids == "exact") for name in written]
    return written, spelt, coded.indices.to_numpy()
