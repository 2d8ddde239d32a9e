"""Reading a torch Dataset: once to learn its rows, and again in each epoch if it is large or augments them.

A row is known by its item as read under one fixed seed. That seed is the same for every row, so neither the epoch nor
a row's place in the Dataset has a part in its identity.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Subset, TensorDataset

from fedunlearn.core import seeding
from fedunlearn.core.schema import VERSION
from fedunlearn.data import items
from fedunlearn.errors import Refused
from fedunlearn.settings.data import Data
from fedunlearn.settings.definition import Settings
from fedunlearn.standalone import resources
from fedunlearn.standalone.columns import of_texts
from fedunlearn.standalone.table import Items, Table
from fedunlearn.system import generators

FIRST_CHUNK, CHUNK_BYTES, PROBES = 16, 16 * resources.MIB, 64
Item = Sequence[NDArray[Any]]
"""An input, a label, any record id, and any subject."""


@contextmanager
def blaming(origin: str) -> Iterator[None]:
    """Refuse whatever the user's own code raises, under its name."""
    try:
        yield
    except Refused:
        raise
    except Exception as error:
        raise Refused(f"{origin} failed: {type(error).__name__}: {error}") from error


def _equal(ours: Item, theirs: Item) -> bool:
    same = (
        a.tolist() == b.tolist() if a.dtype.kind == "O" else a.tobytes() == b.tobytes()
        for a, b in zip(ours, theirs, strict=True)
    )
    return len(ours) == len(theirs) and all(same)


class Reader:
    """Reads one Dataset. `version` is the run's `encoder_version`: an older run takes items with no checks."""

    def __init__(self, origin: str, dataset: Any, settings: Settings, version: int = VERSION) -> None:
        self._origin, self._dataset, self._settings, self._strict = origin, dataset, settings, version > 2
        self._data, self._seed = settings.data if self._strict else Data(), seeding.seed_for(settings.seed, "item")
        self._processed = bool(settings.model.pretrained)
        """Whether images go to a model's own processor, which takes any size."""
        self._members: list[Any] = []
        self._has_subject = False
        self._count, self._augments, self._rereads = len(dataset), False, False
        self._room = resources.room_for_rows() // settings.data.clients
        self._probes: dict[int, Item] = {}
        """A few items from the first pass, to compare a second with."""

    def table(self) -> Table:
        """Read every item. The inputs are kept only if all clients' together would be small."""
        if not self._count:
            return Table.of(self._origin, np.empty(0), np.empty(0, np.int64))
        x, *others = self._whole or self._first_pass()
        y, *ids = (self._column(number, column) for number, column in enumerate(others, 1))
        subjects = ids.pop().astype(str) if self._has_subject else None
        if self._strict:
            items.refuse_doubtful(self._origin, y, ids[0] if ids else None, self._settings)
        table = Table.of(self._origin, of_texts(x) if x.dtype.kind == "O" and x.ndim == 1 else x, y, *ids)
        table = replace(table, subjects=subjects)
        again = Items(self.inputs, np.arange(self._count), self._augments)
        return replace(table, items=again) if self._rereads else table

    def inputs(self, rows: Sequence[int], seeds: seeding.Keys | None) -> list[NDArray[Any]]:
        """Read these rows' inputs: each under its seed, or else as the first pass did."""
        if not self._augments:
            with blaming(self._origin):
                return [self._item(row)[0] for row in rows]
        return [item[0] for item in self._each(rows, [self._seed] * len(rows) if seeds is None else seeds.tolist())]

    def require_same(self, again: Reader) -> None:
        """Refuse a Dataset whose rows could not be had again, or whose labels are drawn at random."""
        rows = sorted(self._probes, reverse=True)  # in another order, which shows a generator that it keeps itself
        first = [self._probes[row] for row in rows]
        if self._count != again._count or not self._count:
            same = self._count == again._count
        elif self._whole:
            same = _equal(self._whole, again._whole)
        else:
            same = all(all(map(_equal, first, again._chunk(rows), strict=True)) for _ in range(1 + self._rereads))
        if not same:
            raise Refused(
                f"{self._origin} gives different rows each time, so no round could be run again. Draw from the global "
                "generators of torch, NumPy or `random`, which are seeded, and not from one that the Dataset keeps or "
                "from `numpy.random.default_rng()`. Copy a stored input before you change it."
            )
        for ours, redrawn in zip(first, self._each(rows, rows), strict=True) if self._augments else ():
            if not np.array_equal(ours[1], redrawn[1]):
                raise Refused(f"{self._origin} draws an item's label at random. Augment the input alone.")
            if ours[0].shape != redrawn[0].shape and not (self._processed and ours[0].ndim > 1):
                raise Refused(f"{self._origin} draws an item's shape at random. {items.ONE_SHAPE}")

    @cached_property
    def _whole(self) -> Item:
        """A TensorDataset's members, for all rows at once, which is many times faster than item by item."""
        dataset, rows = self._dataset, np.arange(self._count)
        while type(subset := dataset) is Subset:
            dataset, rows = subset.dataset, np.asarray(subset.indices)[rows]
        if type(dataset) is not TensorDataset or self._data.shape or self._count * self._item(0)[0].nbytes > self._room:
            return []
        return [items.as_array(self._origin, dataset.tensors[member][rows]) for member in self._members]

    def _first_pass(self) -> list[Any]:
        """List the inputs, or a stand-in with their shape and type, and then the other members."""
        kept, rest, forms = list[NDArray[Any]](), list[list[NDArray[Any]]](), dict[tuple[Any, ...], int]()
        count, step, size, rows = self._count, -(-self._count // PROBES), 0, range(min(FIRST_CHUNK, self._count))
        while rows:
            inputs, *others = zip(*(chunk := self._chunk(rows)), strict=True)
            forms = {(x.shape, x.dtype): row for row, x in zip(rows[::-1], inputs[::-1], strict=True)} | forms
            rest = rest or [[] for _ in others]
            for column, more in zip(rest, others, strict=True):
                column += more
            size += (each := max(x.nbytes for x in inputs)) * len(rows)
            if size <= self._room or inputs[0].dtype.kind == "O":  # texts are all needed, to choose their length
                kept += inputs
            for row in range(-rows.start % step, len(rows), step):
                if each * len(self._probes) <= self._room or len(self._probes) < 2:
                    self._probes[rows[row]] = [inputs[row].copy(), *chunk[row][1:]]
            rows = range(rows.stop, min(count, rows.stop + max(FIRST_CHUNK, CHUNK_BYTES // max(each, 2**15))))
        shape, dtype = self._form(forms)
        self._rereads = len(kept) < count or self._augments or (self._processed and len(forms) > 1)
        if self._rereads and (shape or dtype.kind != "O"):
            return [np.broadcast_to(np.zeros((), dtype), (count, *shape)), *rest]
        return [np.concatenate(kept, axis=None).reshape(count, *shape), *rest]

    def _form(self, forms: dict[tuple[Any, ...], int]) -> tuple[tuple[int, ...], np.dtype[Any]]:
        """Find the inputs' one shape and type, given the first row of each that occurs."""
        (shape, dtype), *others = sorted(forms, key=forms.__getitem__)
        for form in () if self._processed and len(shape) > 1 else others:
            item = f"{self._origin}: item {forms[form]}"
            if form[0] != shape:
                raise Refused(f"{item} has shape {form[0]}, but item 0 has {shape}. {items.ONE_SHAPE}")
            if self._strict and np.uint8 in (dtype, form[1]):  # pixels would be scaled, and the others not
                raise Refused(f"{item} holds {form[1]}, but item 0 holds {dtype}. Give them one type.")
        return shape, np.result_type(*(form[1] for form in forms))

    def _chunk(self, rows: Sequence[int]) -> list[Item]:
        """Read items under the fixed seed. Seeding each is slow, so it starts once one is seen to draw."""
        if not self._augments:
            with blaming(self._origin), generators.seeded(self._seed):
                before, found = generators.state(), [self._item(row) for row in rows]
                self._augments = generators.state() != before
        return self._each(rows, [self._seed] * len(rows)) if self._augments else found

    def _each(self, rows: Sequence[int], seeds: Sequence[int]) -> list[Item]:
        found = []
        with blaming(self._origin), generators.seeded(self._seed):
            for row, seed in zip(rows, seeds, strict=True):
                generators.reseed(seed)
                found.append(self._item(row))
        return found

    def _item(self, row: int) -> Item:
        origin, item = self._origin, self._dataset[row]
        if not self._members:
            self._members = items.members(origin, item, self._data)
            if (subject := items.subject_member(item, self._data)) is not None:
                self._members, self._has_subject = [*self._members, subject], True
        x, y, *others = (item[member] for member in self._members)
        as_it_is = not self._strict and not isinstance(x, str)
        x = items.as_array(origin, x) if as_it_is else items.as_input(origin, x, self._data, self._processed)
        return x, items.as_target(origin, y, self._data), *(items.as_array(origin, other) for other in others)

    def _column(self, number: int, values: Any) -> NDArray[Any]:
        whole = isinstance(values, np.ndarray)
        if any(value.size != 1 for value in values[: 1 if whole else None]):
            if number == 1 and self._settings.task:
                if len(shapes := {value.shape for value in values}) > 1:
                    raise Refused(
                        f"{self._origin} gives labels of the shapes {min(shapes)} and {max(shapes)}, not one."
                    )
                return np.asarray(values)
            member, role = self._members[number], "label" if number == 1 else "record id or subject"
            name = member + 1 if isinstance(member, int) else member
            one_hot = number == 1 and all(np.count_nonzero(value) == 1 for value in values)
            cure = "Give each item its class, not a one-hot vector." if one_hot else f"{items.SECOND} {items.SETTLE}"
            cure += ' If it is meant, set task to "multi-label", "regression" or "segmentation".' * (number == 1)
            raise Refused(f'{self._origin}: member "{name}" is taken for the {role}, but holds several values. {cure}')
        return np.ravel(values) if whole else np.concatenate(values, axis=None)
