"""Predictions and exported models, as files."""

import csv
import json
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save

from fedunlearn.data.encoding import example
from fedunlearn.data.schema import Schema
from fedunlearn.errors import Refused
from fedunlearn.serving.served import Served


def check_target(path: Path, *suffixes: str) -> None:
    if path.suffix.lower() not in suffixes:
        raise Refused(f"cannot write {path}: its name must end in {' or '.join(suffixes)}.")
    if not path.absolute().parent.is_dir():
        raise Refused(f"cannot write {path}: there is no folder {path.parent}.")


def write_predictions(path: Path, probabilities: NDArray[np.float32], schema: Schema) -> None:
    if path.suffix.lower() == ".npy":
        with path.open("wb") as array:
            np.save(array, probabilities)
        return
    labels = [as_cell(label) for label in schema.classes]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["prediction", *labels])
        writer.writerows([labels[row.argmax()], *row] for row in probabilities)


def as_cell(value: int | str) -> int | str:
    """Text that a spreadsheet would run as a formula is marked as text.

    >>> as_cell("=1+1"), as_cell(-1)
    ("'=1+1", -1)
    """
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value


def safetensors_bytes(model: Served, schema: Schema) -> bytes:
    tensors = {name: tensor.clone() for name, tensor in model.tensors.items()}  # tied weights share memory
    return save(tensors, metadata={"classes": json.dumps(schema.classes)})


def export(path: Path, model: Served, schema: Schema) -> None:
    if path.suffix.lower() == ".safetensors":
        path.write_bytes(safetensors_bytes(model, schema))
        return
    program = torch.export.export(model.module(), (example(schema),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    with path.open("wb") as file:
        torch.export.save(program, file, extra_files={"classes.json": json.dumps(schema.classes)})
