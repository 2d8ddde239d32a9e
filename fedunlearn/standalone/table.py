"""A file's contents as they were saved, before any schema is applied."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .errors import Refused
from .schema import plain

Selection = NDArray[Any] | slice


@dataclass(frozen=True)
class Columns:
    """A table's named columns, each of float64 numbers or of text."""

    cells: pa.Table
    named: bool = True
    """Without a header, they are called "1", "2", and so on."""
    unread: tuple[str, ...] = ()
    """The columns of lists or bytes that the settings keep out."""

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, rows: Selection) -> Columns:
        return replace(self, cells=self.cells.take(np.arange(len(self))[rows]))

    @cached_property
    def by_name(self) -> dict[str, pa.ChunkedArray]:
        return dict(zip(map(plain, self.cells.column_names), self.cells.columns, strict=True))


@dataclass(frozen=True)
class ImageFiles:
    """Image files, not yet decoded: each is a path, or the file's bytes."""

    files: NDArray[np.object_]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, rows: Selection) -> ImageFiles:
        return ImageFiles(self.files[rows])

    def contents(self) -> Iterator[bytes]:
        for file in self.files:  # one that is missing is refused when it is decoded
            yield file if isinstance(file, bytes) else file.read_bytes() if file and file.is_file() else b""


@dataclass(frozen=True)
class Items:
    """The inputs of a user's Dataset, to be read when they are needed."""

    read: Callable[[list[int], NDArray[np.uint64] | None], list[NDArray[Any]]]
    """Reads the inputs at these positions; given seeds, each under its own."""
    positions: NDArray[np.intp]
    augments: bool

    def __getitem__(self, rows: Selection) -> Items:
        return replace(self, positions=self.positions[rows])

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return (self.read([position], None)[0] for position in self.positions.tolist())


Inputs = NDArray[Any] | Columns | ImageFiles


@dataclass(frozen=True)
class Table:
    origin: str
    """Where it came from, for error messages."""
    x: Inputs
    y: NDArray[Any] | None
    """A value or an array for each row; or objects, which are image files as in `ImageFiles`."""
    ids: NDArray[np.str_]
    """Each row's record id: the id column, or else its row number in the file."""
    numbered: bool = False
    """Whether the ids are row numbers."""
    owners: NDArray[np.str_] | None = None
    """The column that `data.partition` names."""
    subjects: NDArray[np.str_] | None = None
    """Who each row is about, as the file spells it."""
    paths: NDArray[np.str_] | None = None
    """The paths of the images in a folder, whose ids are these or only their last parts."""
    lacks: str = ""
    """Why it cannot be trained on, though it may be predicted for."""
    columns: tuple[str, ...] = ()
    """The names of all the columns, where the file has any."""
    label_names: tuple[str, ...] = ()
    """The columns that `y` comes from."""
    decimal: str = "auto"
    """What the settings say of the decimal mark, for a `y` of text that is read as numbers."""
    whole: str = ""
    """The column of images or lists that is the whole input, if one is."""
    doubt: str = ""
    """Why no new run may start from it until a setting says how it is meant."""
    label_in_doubt: bool = False
    items: Items | None = None
    """Set where the inputs are read anew. An array in `x` then gives only their shape and type."""

    @classmethod
    def of(cls, origin: str, x: Inputs, y: NDArray[Any] | None = None, ids: NDArray[Any] | None = None) -> Table:
        if ids is None:
            return cls(origin, x, y, np.arange(len(x)).astype(f"U{len(str(len(x)))}"), numbered=True)
        return cls(origin, x, y, ids.astype(str))

    def __len__(self) -> int:
        return len(self.x)

    @property
    def label(self) -> str:
        return ", ".join(self.label_names)

    def take(self, rows: Selection) -> Table:
        columns = self.y, self.owners, self.subjects, self.paths
        y, owners, subjects, paths = (None if column is None else column[rows] for column in columns)
        ids, items = self.ids[rows], self.items and self.items[rows]
        unread = items and isinstance(self.x, np.ndarray)  # indexing would allocate room for all of them
        x = self.x[: len(ids)] if unread else self.x[rows]
        return replace(self, x=x, y=y, ids=ids, owners=owners, subjects=subjects, paths=paths, items=items)

    def only(self, rows: NDArray[np.bool_]) -> Table:
        return self if rows.all() else self.take(rows)

    def without_values(self) -> Table:
        """Drop an array's values, which take much memory. Only its shape and type say anything to the schema."""
        if not isinstance(self.x, np.ndarray):
            return self
        return replace(self, x=np.broadcast_to(np.zeros((), self.x.dtype), self.x.shape))

    def first(self, rows: int | None) -> Table:
        """Take the first rows, or all where there is no limit."""
        return self.take(slice(rows)) if rows and rows < len(self) else self

    def place(self, row: int | np.integer[Any]) -> str:
        """Name a row for a message."""
        return f"{self.origin}: row {self.ids[row]}" + (" (counting from 0)" if self.numbered else "")

    def chunks(self) -> Iterator[bytes | memoryview]:
        """Yield its contents, to be hashed."""
        arrays = [self.y, self.ids, self.owners, self.subjects]
        if self.y is not None and self.y.dtype.kind == "O":
            yield from ImageFiles(self.y).contents()
            del arrays[0]
        if isinstance(self.x, ImageFiles):
            yield from self.x.contents()
        elif isinstance(self.x, Columns):
            for _, column in sorted(self.x.by_name.items()):
                if pa.types.is_floating(column.type):
                    arrays.append(column.to_numpy())
                else:
                    texts, which = distinct_texts(column)
                    arrays.append(which)
                    yield "\0".join(texts).encode()
        else:
            arrays.insert(0, self.x)
        yield from (np.ascontiguousarray(array).data for array in arrays if array is not None)


@dataclass(frozen=True)
class Contents:
    """What one file holds: rows, and perhaps a test split of its own."""

    rows: Table
    test: Table | None = None


def join(origin: str, parts: Sequence[Table]) -> Table:
    """Join several files' rows as one table."""
    first = parts[0]
    if len(parts) == 1:
        return first
    inputs: list[Any] = [part.x for part in parts]
    try:
        x: Inputs
        if isinstance(first.x, Columns):
            x = replace(first.x, cells=pa.concat_tables(p.cells.select(first.x.cells.column_names) for p in inputs))
        elif isinstance(first.x, ImageFiles):
            x = ImageFiles(np.concatenate([p.files for p in inputs]))
        else:
            x = np.concatenate(inputs, casting="same_kind", dtype=first.x.dtype)
    except (ValueError, KeyError, AttributeError, TypeError) as error:
        raise Refused(f"the files in {origin} do not hold the same kind of rows: {error}") from None
    y, ids, owners, subjects = (
        None if any(column is None for column in columns) else np.concatenate(columns)
        for columns in zip(*((p.y, None if p.numbered else p.ids, p.owners, p.subjects) for p in parts), strict=True)
    )
    if len({part.label for part in parts if part.label.isdigit()}) > 1:
        raise Refused(f"the files in {origin} seem to have their labels in different columns. Set data.label.")
    found = replace(Table.of(origin, x, y, ids), columns=first.columns, whole=first.whole)
    found = replace(found, label_names=first.label_names, decimal=first.decimal)
    found = replace(found, doubt=max(p.doubt for p in parts), label_in_doubt=any(p.label_in_doubt for p in parts))
    return replace(found, owners=owners, subjects=subjects, lacks=max(part.lacks for part in parts))


def distinct_texts(column: pa.ChunkedArray) -> tuple[list[str], NDArray[Any]]:
    """List the texts that occur in a column, with "" for a missing one, and which of them each row has."""
    coded = column.cast(pa.large_string()).fill_null("").combine_chunks().dictionary_encode()
    return coded.dictionary.to_pylist(), coded.indices.to_numpy()
