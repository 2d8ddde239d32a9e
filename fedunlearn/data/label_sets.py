"""Reading which labels each row has: from cells such as `a|b`, or from columns of 0 and 1."""

import numpy as np
from numpy.typing import NDArray

from fedunlearn.core.schema import Label, plain
from fedunlearn.data import labels
from fedunlearn.errors import Refused
from fedunlearn.standalone.label_lists import SEPARATOR
from fedunlearn.standalone.table import Table

FLAGS = {"0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}


def of(table: Table) -> tuple[list[Label], NDArray[np.bool_]]:
    """List the labels, and mark which of them each row has. An empty cell has none."""
    y = labels.required(table)
    if y.ndim > 2 or y.dtype.kind == "O":
        raise Refused(f'{table.origin} has an image for each row\'s labels. For masks, set task = "segmentation".')
    cells, which = labels.spellings(y.ravel())
    if y.ndim == 1 and "nan" in cells:
        place = table.place(np.argmax(which == cells.index("nan")))
        raise Refused(f"{place} has NaN for its labels. Leave the cell empty if it has none.")
    if y.ndim == 1:
        sets = [{labels.parse(part.strip()) for part in str(cell).split(SEPARATOR)} - {""} for cell in cells]
        names = list(labels.class_list(label for own in sets for label in own))
        has, column = np.zeros((len(sets), len(names)), bool), {str(name): n for n, name in enumerate(names)}
        for row, own in enumerate(sets):
            has[row, [column[str(label)] for label in own]] = True
        return names, has[which]
    flags, which = [FLAGS.get(plain(str(cell))) for cell in cells], which.reshape(y.shape)
    names = [*map(labels.parse, table.label_names)] if len(table.label_names) > 1 else [*range(y.shape[1])]
    if None in flags:
        row, label = np.argwhere(which == flags.index(None))[0].tolist()
        raise Refused(f'{table.place(row)} has neither 0 nor 1 for the label "{names[label]}".')
    return names, np.array(flags, bool)[which]


def refuse_doubts(table: Table) -> None:
    """Refuse cells that seem to part their labels with another mark, or to hold no labels at all."""
    names, has = of(table)
    if labels.required(table).ndim > 1:
        return
    known = set(map(str, names))
    for position, name in enumerate(map(str, names)):
        if labels.joins(name, known) or name.startswith("["):
            raise Refused(
                f"{table.place(has[:, position].argmax())} seems to part its labels with another mark. Write them as "
                f"a{SEPARATOR}b, or list the labels in data.classes if they are meant."
            )
    if has.sum(1).max() < 2:
        labels.refuse_names(table, names)
