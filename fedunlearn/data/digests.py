"""Hashes of each row of a file, which depend on neither the schema nor the way the file was saved."""

import contextlib
import functools
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from torch import Tensor

from fedunlearn.core import seeding
from fedunlearn.core.lazy import Lazy
from fedunlearn.core.schema import Label, plain
from fedunlearn.core.seeding import Keys
from fedunlearn.data import labels
from fedunlearn.standalone import categories
from fedunlearn.standalone.numbers import MISSING
from fedunlearn.standalone.table import Columns, ImageFiles, Table, distinct_texts

PARTS, INPUT_BITS = 12, 48
LABEL_SHIFT = np.uint64(INPUT_BITS)
MAX_CELLS = 64
"""An array with no more values in a row than this is taken cell by cell, as a table is."""


@dataclass(frozen=True)
class Digests:
    whole: Keys
    """Equal where two rows' inputs and labels are."""
    sketches: Keys
    """A few bits for each part of the inputs, under 16 for the label. They tell an edited row from another row."""
    parts: int

    @classmethod
    def of(cls, table: Table, x: Tensor | Lazy | None, columns: Sequence[str]) -> Digests:
        """Hash each row of a table. Only the named columns count.

        `x` is the table as the model receives it, or None where that depends on another library's version.
        """
        parts, count = np.zeros((PARTS, len(table)), np.uint64), 0
        for count, cells in enumerate(_cells(table, x, columns) if len(table) else (), 1):
            parts[(count - 1) % PARTS] = seeding.mix(parts[(count - 1) % PARTS] ^ cells)
        whole = _targets(table)
        sketches = whole >> LABEL_SHIFT << LABEL_SHIFT
        for number, part in enumerate(parts[:count]):
            whole = seeding.mix(whole ^ part)
            bits = INPUT_BITS // min(count, PARTS)
            sketches |= (part % np.uint64(2**bits)) << np.uint64(number * bits)
        return cls(whole, sketches, min(count, PARTS))


def alike(ours: Keys, theirs: Keys, parts: int) -> NDArray[np.bool_]:
    """Say whether each two sketches agree in at least half of their parts.

    >>> alike(np.uint64([0x1_0002_0003] * 2), np.uint64([0x9_0002_0003, 0x9_0009_0003]), parts=3).tolist()
    [True, False]
    """
    bits = INPUT_BITS // max(parts, 1)
    same = ((ours ^ theirs)[:, None] >> np.arange(0, parts * bits, bits, dtype=np.uint64)) % np.uint64(2**bits) == 0
    return np.asarray(2 * same.sum(1) >= parts)


def label_tags(names: Iterable[Label]) -> Keys:
    """Compute the bits that stand for each label in a sketch."""
    return seeding.keys_for(map(str, names)) >> LABEL_SHIFT


def _targets(table: Table) -> Keys:
    """Hash each row's label, number or array. A fraction is the same however many zeros it is written with."""
    if table.y is None or not len(table):
        return np.zeros(len(table), np.uint64)
    if table.y.dtype.kind == "O":
        return _hashes(ImageFiles(table.y).contents())
    if table.y.ndim > 1 and table.y.dtype.kind not in "US":
        return _hashes(np.ascontiguousarray(row, np.float32).data for row in table.y)
    names, which = labels.spellings(table.y.ravel())
    if labels.are_numbers(names):
        names = [name if isinstance(name, int) else f"{float(name.replace(',', '.')):.6g}" for name in names]
    first, *others = seeding.keys_for(map(str, names))[which].reshape(len(table), -1).T
    return np.asarray(functools.reduce(lambda key, other: seeding.mix(key) ^ other, others, first))


def _cells(table: Table, x: Tensor | Lazy | None, columns: Sequence[str]) -> Iterator[Keys]:
    if isinstance(table.x, Columns):
        for name in columns:
            cells = table.x.by_name.get(plain(name))
            yield np.zeros(len(table), np.uint64) if cells is None else _column(cells)
    elif isinstance(table.x, ImageFiles):
        yield _hashes(table.x.contents())
    elif x is None:
        yield _hashes(np.ascontiguousarray(row, np.float32).data for row in table.items or table.x)
    elif x[:1].numel() <= MAX_CELLS:
        yield from map(_bits, x[:].reshape(len(x), -1).numpy().T)
    else:
        yield _hashes(row.data for batch in x.split(64) for row in batch.contiguous().numpy())


def _column(cells: pa.ChunkedArray) -> Keys:
    """Hash a column's cells, so that a number is the same whether a file holds it as text or as a number."""
    if pa.types.is_floating(cells.type):
        return _bits(cells.to_numpy())
    texts, which = distinct_texts(cells)
    names = [categories.canonical(text) for text in texts]
    values = np.array([_number(name) for name in names])
    words = np.isnan(values) & np.array([name not in MISSING for name in names], bool)
    return np.asarray(np.where(words, seeding.keys_for(names), _bits(values))[which])


def _number(name: str) -> float:
    with contextlib.suppress(ValueError):
        return float(name)
    return np.nan


def _bits(values: NDArray[np.number]) -> Keys:
    """Hash numbers as float32, since that is what a model receives."""
    with np.errstate(over="ignore"):
        rounded = values.astype(np.float32) + np.float32(0)  # the sum turns -0 into 0
    return seeding.mix(np.where(np.isnan(rounded), np.float32("nan"), rounded).view(np.uint32) + np.uint64(1))


def _hashes(rows: Iterable[bytes | memoryview]) -> Keys:
    return np.frombuffer(b"".join(hashlib.sha256(row).digest()[:8] for row in rows), "<u8")
