"""One forward and backward pass of the user's loop, as it is logged."""

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor

from fedunlearn.errors import Refused

Id = int | str
Ids = Id | Iterable[Id] | Tensor

Fate = Literal["counted", "unused", "lost", "discarded"]
"""In the step's gradient; or never differentiated; or thrown away unannounced; or given up by `discard_step`."""

_ID_TYPES = frozenset({int, str})
_SCALARS = (str, int, float)


def as_ids(ids: Ids) -> tuple[Id, ...]:
    """Convert to plain ids. The items of a tensor hash by identity, so they would never be found again."""
    plain: Any = ids.tolist() if hasattr(ids, "tolist") else ids
    items = tuple(plain) if hasattr(plain, "__iter__") and type(plain) is not str else (plain,)
    return items if _ID_TYPES.issuperset(map(type, items)) else tuple(map(as_id, items))


def as_id(value: Any) -> Id:
    plain: Id = value.tolist() if hasattr(value, "tolist") else value
    if type(plain) not in _ID_TYPES:
        raise Refused(f"An id must be an integer or a string, not {value!r}.")
    return plain


@dataclass(frozen=True)
class Batch:
    """A logged batch.

    `data` is None where it was not kept. `random` and `modes` let dropout draw the same masks again.
    """

    id: Id
    sample_ids: tuple[Id, ...]
    data: Any
    weight: float
    random: tuple[Tensor, ...]
    modes: tuple[bool, ...]
    scale: float = 1.0
    """The loss scale of mixed precision."""
    fate: Fate = "counted"
    """One that does not count is logged too: its forward pass moved running statistics, and it can be deleted."""
    attempt: int = 0
    """Shared by the batches of one entry that were skipped together."""

    @property
    def counts(self) -> bool:
        return self.fate == "counted"

    def without(self, samples: Set[Id]) -> Batch:
        data, sample_ids = drop_rows(self.data, self.sample_ids, samples)
        return replace(self, data=data, sample_ids=sample_ids)


def copy_data(data: Any, rows: int) -> Any:
    """Copy a batch, since loaders reuse their buffers. Where `rows` is not 0, every column must have that many."""

    def copy(column: Any) -> Any:
        if rows and len(column) != rows:
            raise Refused(
                f"There are {rows} sample ids, but a column of the batch has {len(column)} rows. Give one id "
                "a row, and put the rows along the first dimension of every tensor."
            )
        return column.detach().clone() if isinstance(column, Tensor) else list(column)

    return _map_columns(copy, data)


def drop_rows(data: Any, sample_ids: tuple[Id, ...], samples: Set[Id]) -> tuple[Any, tuple[Id, ...]]:
    """Return a batch and its ids without the rows of `samples`.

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
    """Apply `change` to each column. A column is a tensor with rows, or a list of strings or numbers."""
    if isinstance(data, Tensor):
        return change(data) if data.ndim else data.detach().clone()
    if isinstance(data, list | tuple):
        if data and all(isinstance(item, _SCALARS) for item in data):
            return change(data)
        return getattr(data, "_make", type(data))(_map_columns(change, item) for item in data)
    if isinstance(data, Mapping):
        return {key: _map_columns(change, value) for key, value in data.items()}
    if data is None or isinstance(data, _SCALARS):
        return data
    raise Refused(
        f"A batch cannot hold a {type(data).__name__}. Use tensors, strings and numbers in dicts, lists or "
        "tuples, or register row numbers and look the rows up in the loss function."
    )
