"""Users' own labels, and their places in the federation's one class list."""

import re
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedunlearn.core.schema import Label, Schema, listing, plain
from fedunlearn.data.targets import UNLISTED, targets_of
from fedunlearn.errors import Refused, suggest
from fedunlearn.standalone.table import Columns, Table, distinct_texts

WHOLE = re.compile(r"(0|-?[1-9][0-9]{0,17})([.,]0{1,2}|\.0{4,})?")
EXPONENT = re.compile(r"-?\d(\.\d+)?[eE]\+\d\d")
"""As `numpy.savetxt` writes every number."""
NO_LABEL = ("na", "n/a", "#n/a", "null", "?")
FRACTION = re.compile(r"-?\d*[.,]\d+([eE][-+]?\d+)?")


def required(table: Table) -> NDArray[Any]:
    if table.y is None or 0 in table.y.shape[1:]:
        raise Refused(table.lacks or f"{table.origin} has no labels.")
    if table.y.dtype.kind not in "biufUSO":
        raise Refused(f"{table.origin}: the labels are {table.y.dtype}, not real numbers or text.")
    return table.y


def is_single(y: NDArray[Any]) -> bool:
    return y.ndim == 1 and y.dtype.kind != "O"


def distinct(table: Table) -> tuple[list[Label], NDArray[Any]]:
    """List the labels that occur, as whole numbers or text, and which one of them each row has."""
    y = required(table)
    if not is_single(y):
        tasks = '"multi-label" or "regression"' if y.ndim == 2 else '"segmentation"'
        raise Refused(
            f"{table.origin} has several values for a label, but a classifier needs one value for each of the "
            f"{len(y)} rows. Give each row its class, not a one-hot vector; or set task = {tasks}."
        )
    labels, positions = spellings(y)
    for position, label in enumerate(labels):
        if label in ("", "nan", "NaN", "inf", "-inf"):
            raise Refused(f"{table.place(np.argmax(positions == position))} has no label. Add one, or remove the row.")
    return labels, positions


def spellings(y: NDArray[Any]) -> tuple[list[Label], NDArray[Any]]:
    """List the distinct values of a column, as whole numbers or text, and which of them each row has."""
    y = y.astype(np.uint8) if y.dtype.kind == "b" else y
    if y.dtype.kind in "US":
        names, positions = distinct_texts(pa.chunked_array(pa.array(y.astype(str), pa.string())))
    else:
        values, positions = np.unique(y, return_inverse=True)
        names = [f"{value:.0f}" if value % 1 == 0 and y.dtype.kind == "f" else str(value) for value in values.tolist()]
    return [parse(name) for name in names], positions


def are_numbers(labels: Iterable[Label]) -> bool:
    return all(isinstance(label, int) or FRACTION.fullmatch(label) for label in labels)


def joins(label: str, known: Set[str]) -> bool:
    """Say whether a label is other known ones, with commas or semicolons between them.

    >>> joins("cough; fever", {"cough", "fever"}), joins("cancer, lung", {"cancer"})
    (True, False)
    """
    parts = [part.strip() for part in re.split("[,;]", label)]
    return len(parts) > 1 and known >= set(parts)


def refuse_names(table: Table, labels: Sequence[Label]) -> None:
    """Refuse a label column that seems to hold names or notes, before a party tells the server its values."""
    if isinstance(table.x, Columns) and len(labels) > max(20, 0.9 * len(table)):
        or_numbers = ' For quantities, set task = "regression".' * are_numbers(labels)
        raise Refused(
            f'{table.origin}: column "{table.label}" has {len(labels)} different values in {len(table)} rows, so it '
            "seems not to hold classes. Set data.label to the right column, or list the classes in data.classes."
            + or_numbers
        )


def parse(name: str) -> Label:
    """Read a label as a whole number if it is one, and else keep it as text.

    >>> parse("3"), parse("3.0"), parse("1.2000e+01"), parse("007"), parse("cat")
    (3, 3, 12, '007', 'cat')
    """
    if EXPONENT.fullmatch(name) and float(name).is_integer():
        return int(float(name))
    return int(whole[1]) if (whole := WHOLE.fullmatch(name)) else name


def refuse_typos(lists: Sequence[tuple[str, Sequence[Label]]]) -> None:
    """Refuse a second spelling of a label, or a mark for "unknown". In a typed table it would become a class."""
    seen: dict[str, tuple[str, str]] = {}
    cure = "Correct it, or list the classes in data.classes if it is meant."
    for origin, classes in lists:
        for label in map(str, classes):
            if plain(label) in NO_LABEL:
                raise Refused(f'{origin} has the label "{label}", which seems to mean that there is none. {cure}')
            first, where = seen.setdefault(plain(label).rstrip("."), (label, origin))
            if first != label:
                raise Refused(f'{origin} has the label "{label}", and {where} has "{first}". {cure}')


def without_final_dots(test: Table | None, classes: Iterable[Label]) -> Table | None:
    """Drop the full stop that ends every row of a test file in C4.5's format, if the training labels have none."""
    if test is None or test.y is None or test.y.dtype.kind != "U" or not np.char.endswith(test.y, ".").all():
        return test
    return test if any(str(label).endswith(".") for label in classes) else replace(test, y=np.char.rstrip(test.y, "."))


def class_list(labels: Iterable[Label]) -> tuple[Label, ...]:
    """Sort the distinct labels: as numbers if all are numbers, and else as text."""
    found = set(labels)
    return tuple(sorted({str(label) for label in found} if any(isinstance(v, str) for v in found) else found))


def unnamed(all_classes: Sequence[Label], kept: Iterable[Label]) -> tuple[Label, ...]:
    """Make the class list of a model that must keep its outputs. A class that nobody has loses only its name.

    >>> unnamed(["0", "1", "rare", "7"], kept=[0, 1, 7])
    (0, 1, '(unused 2)', 7)
    """
    names = {str(label): label for label in kept}
    return tuple(names.get(str(label), f"(unused {position})") for position, label in enumerate(all_classes))


def positions(table: Table, schema: Schema) -> NDArray[np.int64]:
    """Find each row's place in the class list, or -1 where its label is not there."""
    if not len(table):
        return np.empty(0, np.int64)
    labels, which = distinct(table)
    return np.asarray(places(labels, schema)[which])


def places(labels: Iterable[Label], schema: Schema) -> NDArray[np.int64]:
    index = {str(label): position for position, label in enumerate(schema.classes)}
    return np.array([index.get(str(label), UNLISTED) for label in labels], np.int64)


def among(table: Table, names: Sequence[str]) -> NDArray[np.bool_]:
    """Mark which rows have one of these labels. A row with several values, or a mask, has none."""
    if not names or not len(table) or not is_single(required(table)):
        return np.zeros(len(table), bool)
    labels, which = spellings(required(table))
    return np.asarray(np.array([str(label) in names for label in labels])[which])


def refuse_unlisted(table: Table, unlisted: NDArray[np.bool_], schema: Schema) -> None:
    if unlisted.any():
        row, known = table.take(np.flatnonzero(unlisted)[:1]), list(map(str, schema.classes))
        label = next(label for label in targets_of(schema.task).labels(row) if str(label) not in known)
        raise Refused(
            f'{table.place(unlisted.argmax())} has the label "{label}", which is not in this '
            f"run's class list: {listing(known)}.{suggest(str(label), known)}"
        )
