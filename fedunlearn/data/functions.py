"""A user's `module:function`, which returns a client's torch Dataset."""

import inspect
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset, IterableDataset

from fedunlearn.core import seeding
from fedunlearn.core.tensors import seeded
from fedunlearn.data.columns import of_texts
from fedunlearn.data.roles import LABELS
from fedunlearn.data.table import Contents, Table
from fedunlearn.errors import Refused
from fedunlearn.system import plugins


def read_function(name: str, home: Path | None, seed: int, client: str | None = None) -> Contents:
    """Call `function(client)`, or `function()` for test rows, and read its Dataset, or its train and test pair."""
    function = plugins.load(name, home or Path.cwd())
    origin = name if client is None else f'{name}("{client}")'
    try:
        with _seeded(seeding.seed_for(seed, "dataset", client or "")):
            made = function() if client is None else function(_as_declared(function, client))
            pair = isinstance(made, tuple | list) and len(made) == 2 and isinstance(made[0], Dataset | DataLoader)
            return Contents(*(_table(origin, part) for part in (made if pair else [made])))
    except Refused:
        raise
    except Exception as error:
        raise Refused(f"{origin} failed: {type(error).__name__}: {error}") from error


def _as_declared(function: Any, client: str) -> str | int:
    """Give the client's id as the type that the function declares. Flower's apps number their partitions."""
    first = next(iter(inspect.signature(function).parameters.values()), None)
    return int(client) if first and first.annotation in (int, "int") else client


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed every global generator, so that all workers get the same rows from a function that shuffles or augments."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        with seeded(seed):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _table(origin: str, dataset: Any) -> Table:
    dataset = dataset.dataset if isinstance(dataset, DataLoader) else dataset
    indexed = hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)
    if not indexed and not hasattr(dataset, "__iter__"):
        raise Refused(f"{origin} returned a {type(dataset).__name__}, not a torch Dataset.")
    items = [_fields(origin, item) for item in ((dataset[i] for i in range(len(dataset))) if indexed else dataset)]
    if not items:
        return Table.of(origin, np.empty(0), np.empty(0, np.int64))
    x, y, *ids = zip(*items, strict=True)
    inputs = of_texts(np.array(x, object)) if isinstance(x[0], str) else _stacked(origin, x)
    singles = [_stacked(origin, column) for column in (y, *ids)]
    if any(column.size != len(items) for column in singles):
        raise Refused(f"{origin} gives several values for a label. Give each item one class, not a one-hot vector.")
    return Table.of(origin, inputs, *(column.ravel() for column in singles))


def _fields(origin: str, item: Any) -> tuple[Any, ...]:
    if isinstance(item, Mapping):
        label, inputs = [key for key in item if key in LABELS], [key for key in item if key not in (*LABELS, "id")]
        item = [item[key] for key in (*inputs, *label, "id") if key in item] if len(label) == len(inputs) == 1 else ()
    if not isinstance(item, tuple | list) or len(item) not in (2, 3):
        raise Refused(
            f'{origin} must give (input, label), (input, label, record id), or a dict of an input and "label".'
        )
    return tuple(item)


def _stacked(origin: str, values: tuple[Any, ...]) -> NDArray[Any]:
    arrays = [value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value) for value in values]
    for row, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            raise Refused(f"{origin}: item {row} has shape {array.shape}, but item 0 has {arrays[0].shape}.")
    return np.stack(arrays)
