"""Reading the record that a client of a format 1 run kept. It has no sketches, and its hashes have no key."""

import hashlib
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedunlearn.core import seeding
from fedunlearn.core.rows import Rows
from fedunlearn.data.digests import Digests
from fedunlearn.data.row_record import NEVER, Record
from fedunlearn.standalone.table import Table

MARK = "moved"
"""An array that only such a record has."""


def upgrade(old: dict[str, NDArray[Any]], table: Table, rows: Rows, digests: Digests, columns: list[str]) -> Record:
    """Convert a format 1 record. Rows that are still in the file get their fingerprints from it; others get none."""
    keys, count = old["keys"], len(old["keys"])
    record = Record().with_ids(keys, np.arange(count))
    if table.numbered:
        found = Record().with_ids(old["fingerprints"], np.arange(count)).find(_fingerprints(rows))
    else:
        found = record.find(seeding.keys_for(_first_ids(table, old["fingerprints"]).tolist()))
    here = np.flatnonzero(found >= 0)
    fingerprints, sketches, places = np.zeros(count, np.uint64), np.zeros(count, np.uint64), np.arange(count)
    fingerprints[found[here]], sketches[found[here]] = digests.whole[here], digests.sketches[here]
    if len(here) == len(table):  # nothing in the file is unknown, so the others have left it
        places[:], places[found] = -1, here
    since, until = np.where(old["since"] == old["since"][0], 0, old["since"]), np.full(count, NEVER)
    return Record(
        keys, np.arange(count), fingerprints, fingerprints, sketches, places, since, until,
        record.ids, record.id_rows, columns=tuple(columns),
    )  # fmt: skip


def _fingerprints(rows: Rows) -> seeding.Keys:
    """Hash each row's contents, with how many equal rows came before it."""
    seen: Counter[str] = Counter()
    names = []
    for x, y in zip(rows.x[:].numpy(), rows.y.tolist(), strict=True):
        contents = f"{hashlib.sha256(x.tobytes()).hexdigest()} {y}"
        seen[contents] += 1
        names.append(f"{contents} {seen[contents]}")
    return seeding.keys_for(names)


def _first_ids(table: Table, fingerprints: seeding.Keys) -> NDArray[np.str_]:
    """Find the ids that rows first had. An image went by its name, or by its path if it had a namesake."""
    ids = table.ids
    if table.paths is not None:
        for form in (table.paths, np.array([path.rpartition("/")[2] for path in table.paths], str)):
            named = seeding.keys_for(f"{path}\0{name}" for path, name in zip(table.paths, form, strict=True))
            ids = np.where(np.isin(named, fingerprints), form, ids)
    return ids
