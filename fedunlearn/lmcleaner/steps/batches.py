"""One forward and backward pass of the user's loop, as it is logged."""

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from fedunlearn.errors import Refused

Id = int | str
Ids = Id | Iterable[Id] | Tensor


def as_ids(ids: Ids) -> tuple[Id, ...]:
    """Plain ids. The items of a tensor hash by identity, so they would never be found again."""
    plain = ids.tolist() if isinstance(ids, Tensor | np.ndarray | np.generic) else ids
    items = tuple(plain) if isinstance(plain, Iterable) and not isinstance(plain, str) else (plain,)
    if set(map(type, items)) <= {int, str}:
        return items
    items = tuple(item.tolist() if isinstance(item, Tensor | np.generic) else item for item in items)
    if strays := [item for item in items if type(item) not in (int, str)]:
        raise Refused(f"An id must be an integer or a string, not {strays[0]!r}.")
    return items


@dataclass(frozen=True)
class Batch:
    """`data` is None where it was not kept. `random` and `modes` let dropout draw the same masks again."""

    id: Id
    sample_ids: tuple[Id, ...]
    data: Any
    weight: float
    random: tuple[Tensor, ...]
    modes: tuple[bool, ...]

    def without(self, samples: Set[Id]) -> "Batch":
        data, sample_ids = drop_rows(self.data, self.sample_ids, samples)
        return replace(self, data=data, sample_ids=sample_ids)


def copy_data(data: Any, rows: int) -> Any:
    """A copy, since loaders reuse their buffers. Where `rows` is not 0, every column must have that many."""

    def copy(column: Any) -> Any:
        if rows and len(column) != rows:
            raise Refused(
                f"There are {rows} sample ids, but a column of the batch has {len(column)} rows. Give one id "
                "a row, and put the rows along the first dimension of every tensor."
            )
        return column.detach().clone() if isinstance(column, Tensor) else list(column)

    return _map_columns(copy, data)


def drop_rows(data: Any, sample_ids: tuple[Id, ...], samples: Set[Id]) -> tuple[Any, tuple[Id, ...]]:
    """
    >>> drop_rows({"text": ["a", "b", "c"]}, (7, 8, 9), {8})
    ({'text': ['a', 'c']}, (7, 9))
    """
    if samples.isdisjoint(sample_ids):
        return data, sample_ids
    rows = [row for row, sample in enumerate(sample_ids) if sample not in samples]

    def select(column: Any) -> Any:
        return column[rows] if isinstance(column, Tensor) else [column[row] for row in rows]

    return _map_columns(select, data), tuple(sample_ids[row] for row in rows)


def _map_columns(change: Callable[[Any], Any], data: Any) -> Any:
    """A column is a tensor with rows, or a list of strings or numbers."""
    if isinstance(data, Tensor):
        return change(data) if data.ndim else data.detach().clone()
    if isinstance(data, Mapping):
        return {key: _map_columns(change, value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        if data and all(isinstance(item, str | int | float) for item in data):
            return change(data)
        return getattr(data, "_make", type(data))(_map_columns(change, item) for item in data)
    if data is None or isinstance(data, str | int | float):
        return data
    raise Refused(
        f"A batch cannot hold a {type(data).__name__}. Use tensors, strings and numbers in dicts, lists or "
        "tuples, or register row numbers and look the rows up in the loss function."
    )
