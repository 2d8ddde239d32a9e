"""Telling what a table's columns are for, where the settings do not say, and when that is in doubt."""

import math
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from . import numbers, scaling, text
from .schema import Reading, Role, listing, plain

LABELS = ("label", "labels", "target", "class", "y", "outcome")
TEXT_NAMES = ("text", "sentence", "content", "review", "message", "title", "description")
RECORDS = "patient|subject|person|participant|user|customer|record|case|sample|row|serial"
ID_NAME = re.compile(rf"(?i:({RECORDS})[\W_]?(id|no|nr|nbr|num|number|key|code|#)\.?|[pu]id|[gu]uid|mrn|idx?|#)")
MAYBE_ID_NAME = re.compile(rf"(?i:{RECORDS}|index|.*[\W_]idx?|id[\W_].*)|.*[a-z](Id|ID)")
SAMPLE, FEW = 2000, 20


def label(origin: str, cells: pa.Table, named: bool) -> tuple[str, str]:
    """Find the label column, if there is one, and say what is in doubt about it."""
    names = cells.column_names
    if named:
        likely = [name for name in names if plain(name) in LABELS]
        found = [name for name in likely if plain(name) == "label"] or likely
        cure = f"Set data.label to one of {listing(names)}."
    else:
        found = likely = [name for name in dict.fromkeys([names[0], names[-1]]) if _class_like(cells[name])]
        cure = 'It has no header, so set data.label to the column\'s number, counting from 1, or data.header to "yes".'
    doubt = f"cannot tell which column of {origin} holds the labels. {cure}"
    if len(found) != 1:
        return "", doubt
    (name,), sure = found, all(plain(other) in ("y", "class") for other in likely if other not in found)
    if not named or plain(name) in ("y", "class"):  # a coordinate, a passenger's class or a place is as often an input
        few = {other for other in names if _class_like(sample(cells[other]), FEW)}
        sure = few <= {name} or (name in few and name == names[-1])
    return name, "" if sure else doubt


def role(name: str, cells: pa.ChunkedArray, data: Reading) -> tuple[Role, bool]:
    """Find the role of a column that may be an input, and say whether it is in doubt."""
    if data.text or plain(name) in map(plain, data.categories):
        return "text" if data.text else "category", False
    is_number, values = pa.types.is_floating(cells.type), sample(cells)
    values = values.filter(pc.invert(pc.is_nan(values))) if is_number else numbers.blanked(values).drop_null()
    if not len(values):
        return "empty", False
    count, guessing = len(values.unique()), not data.features
    share = count / len(values)
    is_number = is_number or numbers.date_like(values) or pc.mean(numbers.numeric(values)).as_py() > 0.8
    if not is_number and (share > 0.2 or plain(name) in TEXT_NAMES) and _is_text(plain(name), values, share):
        return "text", False
    if guessing and names_rows(name, cells):
        return "identifier", 1 < count <= FEW and share <= 0.5 and not ID_NAME.fullmatch(name)
    if is_number:
        return "number", False
    if guessing and share > 0.8 and len(values) >= scaling.MIN_ROWS:
        return "identifier", False
    coded = pc.all(pc.match_substring_regex(values, r"\d")).as_py()
    return "category", guessing and count > FEW and (coded or share > 0.2)


def names_rows(name: str, cells: pa.ChunkedArray) -> bool:
    """Say whether a column is named as an id, or holds whole numbers too close together to differ by chance."""
    if ID_NAME.fullmatch(name) or MAYBE_ID_NAME.fullmatch(name):
        return True
    if not pa.types.is_floating(cells.type) or len(cells) < scaling.MIN_ROWS:
        return False
    return all(_counts(part.to_numpy(), len(cells)) for part in (cells[:SAMPLE], cells))


def sample(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Take cells at even steps through a column."""
    return cells if len(cells) <= SAMPLE else cells.take(np.arange(0, len(cells), math.ceil(len(cells) / SAMPLE)))


def _counts(values: np.ndarray, rows: int) -> bool:
    whole = np.isfinite(values).all() and (values == values.round()).all()
    return bool(whole and np.ptp(values) <= max(1.2 * rows, rows**2 / 20) and len(np.unique(values)) == len(values))


def _class_like(cells: pa.ChunkedArray, most: float = math.inf) -> bool:
    if pa.types.is_nested(cells.type) or not 1 < len(values := cells.unique()) <= min(most, max(2, len(cells) // 2)):
        return False
    return not any(re.fullmatch(r"-?\d*[.,]\d*[1-9].*|(\S+\s+){4}.*", str(value)) for value in values.to_pylist())


def _is_text(name: str, values: pa.ChunkedArray, share: float) -> bool:
    words = text.word_counts(values.combine_chunks()).mean()
    spaced = pc.mean(pc.match_substring_regex(values, rf"\pL\W*\s\W*\pL|{text.UNSPACED}")).as_py() > 0.5
    return bool(name == "text" or (name in TEXT_NAMES and (words >= 3 or share > 0.5)) or (spaced and words >= 4))
