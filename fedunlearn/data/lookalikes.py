"""Telling when labels that could be trained as classes were more likely meant for another task."""

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedunlearn.core.schema import Label
from fedunlearn.data import labels
from fedunlearn.errors import Refused
from fedunlearn.standalone.label_lists import SEPARATOR
from fedunlearn.standalone.table import ImageFiles, Table

QUANTITIES = {
    *("days", "nights", "hours", "minutes", "seconds", "weeks", "months", "years", "age", "time", "duration", "los"),
    *("length", "count", "total", "amount", "quantity", "price", "cost", "salary", "income", "sales", "visits"),
}
GROUPINGS = {"class", "category", "group", "band", "bin", "bucket", "range", "type", "kind", "code", "id", "label"}
FEW = 10
"""So many whole numbers are taken for classes, whatever their frequencies."""
OR_CLASSES = 'Set task = "{}", or task = "classification" if each value is a class.'


def refuse(tables: Sequence[Table]) -> None:
    """Refuse labels that seem to be real numbers, counts, or lists of labels."""
    rows = Counter[Label]()
    for table in tables:
        found, which = labels.distinct(table)
        rows.update(dict(zip(found, np.bincount(which).tolist(), strict=True)))
        texts, known = [label for label in found if isinstance(label, str)], set(map(str, found))
        if texts and labels.are_numbers(found):
            place = table.place(np.argmax(which == found.index(texts[0])))
            raise Refused(f"{place} has a fraction for its label. {OR_CLASSES.format('regression')}")
        if several := [text for text in texts if SEPARATOR in text or labels.joins(text, known)]:
            place = table.place(np.argmax(which == found.index(several[0])))
            raise Refused(f"{place} seems to have several labels in one cell. {OR_CLASSES.format('multi-label')}")
    table, values = tables[0], sorted(label for label in rows if isinstance(label, int))
    if len(values) < max(3, len(rows)):
        return
    flat = not isinstance(table.x, ImageFiles) and len(getattr(table.x, "shape", ())) < 3
    if _names_a_quantity(table.label) or (flat and _spread_as_counts(values, np.array([rows[v] for v in values]))):
        which_labels = f'column "{table.label}" seems' if table.label else "the labels seem"
        raise Refused(
            f"{table.origin}: {which_labels} to hold counts or amounts, not classes. {OR_CLASSES.format('regression')}"
        )


def _names_a_quantity(name: str) -> bool:
    """Say whether a column's name is that of a quantity.

    >>> [_names_a_quantity(name) for name in ("LengthOfStay", "n_visits", "age group", "stage")]
    [True, True, False, False]
    """
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
    return bool(words & QUANTITIES) and not words & GROUPINGS


def _spread_as_counts(values: Sequence[int], rows: NDArray[np.int64]) -> bool:
    """Say whether sorted whole numbers, each with its number of rows, are spread as a quantity is.

    Classes are numbered in no order, so however uneven they are, neighbours' frequencies have nothing to do with each
    other. A quantity's rise and fall together, and thin out towards its largest values; or it hardly repeats at all.
    """
    span = values[-1] - values[0] + 1
    if len(values) <= FEW:
        return False
    if span > 200 and len(values) > max(2 * FEW, rows.sum() / 3):
        return True
    width = -(-span // 200)
    counted = np.bincount([(value - values[0]) // width for value in values], rows)
    level = np.log1p(counted) - np.log1p(counted).mean()
    smooth = level[1:] @ level[:-1] > min(0.5, 3 / math.sqrt(len(level))) * (level @ level)
    return bool(smooth and counted[-(len(counted) // 5) :].sum() < 0.05 * rows.sum())
