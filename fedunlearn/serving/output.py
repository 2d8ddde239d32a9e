"""Predictions and exported models, as files."""

import csv
import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from safetensors.torch import save

from fedunlearn.core.schema import Schema
from fedunlearn.data.encoding import example
from fedunlearn.errors import Refused
from fedunlearn.serving.served import Served


def check_target(path: Path, *suffixes: str) -> None:
    if path.suffix.lower() not in suffixes:
        raise Refused(f"cannot write {path}: its name must end in {' or '.join(suffixes)}.")
    if not path.absolute().parent.is_dir():
        raise Refused(f"cannot write {path}: there is no folder {path.parent}.")


def write_predictions(
    path: Path, probabilities: NDArray[np.float32], schema: Schema, ids: NDArray[np.str_] | None = None
) -> None:
    """Write a `.npy` or a CSV file. The CSV starts each row with its record id, where the rows have any."""
    if path.suffix.lower() == ".npy":
        with path.open("wb") as array:
            np.save(array, probabilities)
        return
    labels = [as_cell(label) for label in schema.classes]
    columns: list[list[Any]] = [["prediction", *(labels[best] for best in probabilities.argmax(1).tolist())]]
    columns += [
        [label, *pa.array(p).cast(pa.string()).to_pylist()] for label, p in zip(labels, probabilities.T, strict=True)
    ]
    if ids is not None:
        columns.insert(0, ["id", *map(as_cell, ids.tolist())])
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(zip(*columns, strict=True))


def as_cell(value: int | str) -> int | str:
    """Mark as text any text that a spreadsheet would run as a formula.

    >>> as_cell("=1+1"), as_cell(-1)
    ("'=1+1", -1)
    """
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value


def safetensors_bytes(model: Served, schema: Schema) -> bytes:
    tensors = {name: tensor.clone() for name, tensor in model.tensors.items()}  # tied weights share memory
    return save(tensors, metadata=_about(schema))


def export(path: Path, model: Served, schema: Schema) -> None:
    if path.suffix.lower() == ".safetensors":
        path.write_bytes(safetensors_bytes(model, schema))
        return
    module = model.module()
    try:
        program = torch.export.export(module, (example(schema),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    except Exception as error:  # torch has no one class for a model that it cannot trace
        reason = str(error).strip().partition("\n")[0]
        raise Refused(
            f"cannot write {path}: torch.export cannot trace this model, as when its steps depend on its input's "
            f"values ({type(error).__name__}: {reason}). Export .safetensors, and load them into your own model."
        ) from error
    with path.open("wb") as file:
        torch.export.save(program, file, extra_files={f"{name}.json": text for name, text in _about(schema).items()})


def _about(schema: Schema) -> dict[str, str]:
    """Describe what an exported model's outputs and inputs mean."""
    return {
        "classes": json.dumps(schema.classes),
        "schema": schema.model_dump_json(exclude={"source_sha256", "empty", "encoder_version"}),
    }
