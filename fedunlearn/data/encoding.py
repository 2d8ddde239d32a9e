"""Agreeing on a schema, and turning tables into rows under it."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedunlearn.core import seeding
from fedunlearn.core.lazy import Lazy, Positions
from fedunlearn.core.rows import Rows
from fedunlearn.core.schema import VERSION, Column, Kind, Label, Schema, Tokens, listing
from fedunlearn.data import agreement, items, labels
from fedunlearn.data.targets import targets_of
from fedunlearn.errors import Refused
from fedunlearn.settings.definition import Settings
from fedunlearn.standalone import arrays, images, inputs, processing, resources
from fedunlearn.standalone.table import Columns, ImageFiles, Table

MAX_ROW_SIZE = 1 << 24


def describe(table: Table, settings: Settings, labelled: Sequence[Table | None]) -> Schema:
    """Describe what one party tells the server: the inputs and targets of `table`, and the labels of `labelled`."""
    known = {"task": settings.task_name, "classes": classes_of(labelled, settings)}
    if not len(table):
        return Schema(shape=(), kind="float", empty=True, **known)
    inputs = _describe_inputs(table, settings).model_copy(update=known)
    return targets_of(settings.task_name).describe(inputs, table, settings)


def _describe_inputs(table: Table, settings: Settings) -> Schema:
    if isinstance(x := table.x, Columns):
        return agreement.describe(table, x, settings)
    if isinstance(x, ImageFiles):
        return Schema(classes=(), shape=images.shape_for(table, x), kind="pixels", resized=True)
    return Schema(classes=(), shape=x.shape[1:], kind=arrays.kind_of(table.origin, x))


def refuse_doubts(tables: Sequence[Table | None], settings: Settings) -> None:
    """Refuse to start a run on files that could be meant in two ways, or that spell a label differently."""
    filled = [table for table in tables if table]
    if doubt := next((table.doubt for table in filled if table.doubt), None):
        raise Refused(doubt)
    if len(places := {table.label: table.origin for table in filled if table.label.isdigit()}) > 1:
        found = " but ".join(f"column {label} of {origin}" for label, origin in list(places.items())[:2])
        raise Refused(f"the labels seem to be in {found}. Set data.label to the column's number.")
    targets = targets_of(settings.task_name)
    if filled:
        targets.refuse_doubts(filled, settings)
    if len(filled) > 1 and not settings.data.classes and isinstance(filled[0].x, Columns):
        labels.refuse_typos([(table.origin, targets.classes(table, settings)) for table in filled])


def classes_of(tables: Sequence[Table | None], settings: Settings) -> tuple[Label, ...]:
    found = (label for table in tables if table for label in targets_of(settings.task_name).classes(table, settings))
    return _stated_classes(settings) or labels.class_list(found)


def agree(
    described: Iterable[tuple[str, Schema]],
    settings: Settings,
    test_classes: Sequence[Label] = (),
    all_classes: Sequence[Label] = (),
    starting: bool = True,
    version: int = VERSION,
) -> Schema:
    """Agree on one schema for several parties, each named for error messages. What `settings` state comes first.

    `all_classes` is the class list with nothing left out. It keeps its length where only one class would be left.
    """
    everyone, data = list(described), settings.data
    if not (parts := [(origin, schema) for origin, schema in everyone if not schema.empty]):
        raise Refused(f"there are no rows in {listing([origin for origin, _ in everyone]) or 'the data'}.")
    lists = [*((origin, schema.classes) for origin, schema in everyone), (data.test or "the test data", test_classes)]
    classes = _stated_classes(settings) or labels.class_list(label for _, own in lists for label in own)
    classes = labels.unnamed(all_classes, classes) if len(classes) < 2 <= len(all_classes) else classes
    _require_two(classes, settings)
    tables = [origin for origin, schema in parts if schema.tokens]
    if tables and (other := next((origin for origin, s in parts if not s.tokens), None)):
        raise Refused(f"{tables[0]} is a table, but {other} holds arrays or images. Give every client the same kind.")
    if tables and not data.classes:
        labels.refuse_typos(lists)
    return _completed(_agree_inputs(parts, settings, starting, version), classes, parts, settings)


def _agree_inputs(parts: list[tuple[str, Schema]], settings: Settings, starting: bool, version: int) -> Schema:
    data, tables = settings.data, [origin for origin, schema in parts if schema.tokens]
    if not tables and version > 2 and (processed := _processed(parts[0][1].shape, settings)):
        return processed
    schema = agreement.agree(parts, settings, starting) if tables else _agree_arrays(parts, settings)
    shape = data.shape or schema.shape
    if tables and (len(shape) != 1 if schema.tokens else math.prod(shape) != schema.shape[0]):
        takes = (
            "text takes one length" if schema.tokens else f"the columns of {tables[0]} give {schema.shape[0]} inputs"
        )
        raise Refused(f"data.shape is {shape}, but {takes}.")
    return schema.model_copy(update={"shape": _bounded(shape)})


def _completed(
    inputs: Schema, classes: tuple[Label, ...], parts: Sequence[tuple[str, Schema]], settings: Settings
) -> Schema:
    agreed = inputs.model_copy(update={"task": settings.task_name, "classes": classes})
    return targets_of(settings.task_name).agree(agreed, parts, settings)


def stated(settings: Settings) -> Schema | None:
    """Build the schema, where `data.classes` and `data.shape` give it without a look at any file."""
    data = settings.data
    if not data.classes or not data.shape:
        return None
    _require_two(classes := _stated_classes(settings), settings)
    return _completed(_stated_inputs(settings), classes, [], settings)


def _stated_inputs(settings: Settings) -> Schema:
    data, shape = settings.data, _bounded(settings.data.shape)
    if data.text:
        columns = [Column(name=name, role="text") for name in data.text]
        tokens = Tokens(tokenizer=settings.model.pretrained)
        return Schema(classes=(), shape=(math.prod(shape),), kind="integer", columns=columns, tokens=tokens)
    usual: Kind = "pixels" if len(shape) > 1 else "float"
    kind = usual if data.kind == "auto" else data.kind
    return _processed(shape, settings) or Schema(classes=(), shape=shape, kind=kind, pixel_range=data.pixel_range)


def encode(table: Table, schema: Schema, any_label: bool = False) -> Rows:
    """Encode a table as rows. With `any_label`, a label that is not in the class list is -1, and is not refused."""
    y = torch.from_numpy(targets_of(schema.task).encode(table, schema))
    if not any_label:
        labels.refuse_unlisted(table, unlisted(y, schema), schema)
    x = y if schema.generates else features(table, schema)
    return Rows(x, y, table.ids, seeding.keys_for(table.ids.tolist()))


def unlisted(y: Tensor, schema: Schema) -> NDArray[np.bool_]:
    """Mark the encoded rows that have a label which is not in the class list."""
    return targets_of(schema.task).unlisted(y.numpy())


def features(table: Table, schema: Schema) -> Tensor | Lazy:
    """Encode a table's inputs, with labels or none. Those that are large or augmented are read a batch at a time."""
    images_or_items = table.items or isinstance(table.x, ImageFiles) or schema.processor
    large = images_or_items and 4 * len(table) * math.prod(schema.shape) > resources.room_for_rows()
    if large or (table.items and table.items.augments):
        return Lazy(partial(_read, table, schema, _stamps(table)), np.arange(len(table)))
    return _encoded(table, schema)


def _read(table: Table, schema: Schema, stamps: NDArray[Any], rows: Positions, seeds: seeding.Keys | None) -> Tensor:
    part = table.take(rows)
    if (changed := _stamps(part) != stamps[rows]).any():
        raise Refused(f"{part.place(changed.argmax())} has changed while it was in use.")
    return _encoded(part, schema, seeds)


def _stamps(table: Table) -> NDArray[np.int64]:
    """Give each image file's time of change, or 0, so that a later read cannot get another row than was indexed."""
    files = table.x.files if isinstance(table.x, ImageFiles) else [None] * len(table)
    return np.array([f.stat().st_mtime_ns if isinstance(f, Path) and f.is_file() else 0 for f in files], np.int64)


def _encoded(table: Table, schema: Schema, seeds: seeding.Keys | None = None) -> Tensor:
    x = table.x
    if not len(table):
        return example(schema, 0)
    read = table.items.read(table.items.positions.tolist(), seeds) if table.items else None
    if read and schema.processor:
        return torch.from_numpy(processing.encode(table, read, schema))
    return torch.from_numpy(inputs.encode(table, items.stacked(table.origin, read, x) if read else x, schema))


def example(schema: Schema, rows: int = 2) -> Tensor:
    """Make up inputs of the right shape and type."""
    values = torch.rand(rows, *schema.shape, generator=torch.Generator().manual_seed(0))
    return values.round().long() if schema.kind == "integer" else values


def _agree_arrays(parts: list[tuple[str, Schema]], settings: Settings) -> Schema:
    data, side = settings.data, images.BUILT_IN_SIDE if settings.model.built_in else images.MAX_SIDE
    fixed = [(origin, schema.shape) for origin, schema in parts if not schema.resized]
    for origin, shape in fixed:
        if shape != fixed[0][1] and not data.shape:
            raise Refused(f"rows have shape {fixed[0][1]} in {fixed[0][0]}, but {shape} in {origin}.")
    kinds = {schema.kind for _, schema in parts}
    kind: Kind = "pixels" if "pixels" in kinds else "float" if "float" in kinds else "integer"
    return Schema(
        classes=(),
        shape=fixed[0][1] if fixed else images.agree([schema.shape for _, schema in parts], side),
        kind=kind if data.kind == "auto" else data.kind,
        resized=not fixed,
        pixel_range=data.pixel_range,
    )


def _processed(shape: tuple[int, ...], settings: Settings) -> Schema | None:
    """Build the schema for images that a Hugging Face model's own processor prepares, where these are such."""
    name, data = settings.model.pretrained, settings.data
    if not name or len(shape) < 2 or data.kind in ("float", "integer"):
        return None
    shape = _bounded(processing.shape_for(name))
    return Schema(classes=(), shape=shape, kind="float", processor=name, pixel_range=data.pixel_range)


def _stated_classes(settings: Settings) -> tuple[Label, ...]:
    if settings.data.classes and not targets_of(settings.task_name).lists_classes:
        raise Refused(f'data.classes is set, but task = "{settings.task}" has no classes. Leave it out.')
    return labels.class_list(map(labels.parse, settings.data.classes))


def _require_two(classes: tuple[Label, ...], settings: Settings) -> None:
    if len(classes) < 2 and targets_of(settings.task_name).lists_classes:
        raise Refused(f'the only label is "{"".join(map(str, classes))}"; a classifier needs two classes or more.')


def _bounded(shape: tuple[int, ...]) -> tuple[int, ...]:
    if not 0 < math.prod(shape) <= MAX_ROW_SIZE:
        raise Refused(f"rows have shape {shape}, but a row must hold from 1 to {MAX_ROW_SIZE:,} values.")
    return shape
