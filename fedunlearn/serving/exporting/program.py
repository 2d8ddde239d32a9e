"""A model as a program that plain torch loads."""

import io
import json
from pathlib import Path

import torch
from torch import nn
from torch.export import ExportedProgram

from fedunlearn.core.schema import Schema
from fedunlearn.core.tensors import seeded
from fedunlearn.data.encoding import example
from fedunlearn.errors import Refused

CURE = "Export .safetensors, and load them into your own model."
TORCH_OWN = ("aten", "prims", "higher_order")
"""The namespaces of the operators that torch has without any other code."""


def trace(target: Path, module: nn.Module, schema: Schema) -> ExportedProgram:
    """Trace a model for batches of any size. Nothing in the program says where the model's source lies."""
    try:
        program = torch.export.export(module, (example(schema),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    except Exception as error:  # torch has no one class for a model that it cannot trace
        raise Refused(
            f"cannot write {target}: torch.export cannot trace this model, as when its steps depend on its input's "
            f"values ({_first_line(error)}). {CURE}"
        ) from error
    for node in _nodes(program):
        node.meta.pop("stack_trace", None)
    return program


def as_bytes(program: ExportedProgram, schema: Schema) -> bytes:
    extras = {f"{name}.json": text for name, text in about(schema).items()}
    torch.export.save(program, buffer := io.BytesIO(), extra_files=extras)
    return buffer.getvalue()


def about(schema: Schema) -> dict[str, str]:
    """Describe what an exported model's outputs and inputs mean."""
    return {
        "classes": json.dumps(schema.classes),
        "schema": schema.model_dump_json(exclude={"source_sha256", "empty", "encoder_version"}),
    }


@torch.no_grad()
def check(target: Path, saved: Path, module: nn.Module, schema: Schema, batch: int) -> None:
    """Refuse a saved program that needs other code, or that would not give the model's answers for a `batch`."""
    with saved.open("rb") as file:
        program = torch.export.load(file)
    for node in _nodes(program):
        if getattr(node.target, "namespace", "aten") not in TORCH_OWN:
            raise Refused(f"cannot write {target}: the model uses {node.target}, which plain torch lacks. {CURE}")
    if any(rows.upper < batch for size, rows in program.range_constraints.items() if str(size).startswith("s")):
        raise Refused(f"cannot write {target}: once traced, the model takes no batch of {batch} rows. {CURE}")
    traced = program.module()
    for x in (example(schema, 1), example(schema, 3)):
        try:
            with seeded(0):
                theirs = traced(x.clone())
            with seeded(0):
                torch.testing.assert_close(theirs, module(x), rtol=1e-3, atol=1e-4, equal_nan=True)
        except Exception as error:
            raise Refused(
                f"cannot write {target}: once traced, the model does not give its own answers for a batch of "
                f"{len(x)} ({_first_line(error)}). {CURE}"
            ) from error


def _nodes(program: ExportedProgram) -> list[torch.fx.Node]:
    parts = (part for part in program.graph_module.modules() if isinstance(part, torch.fx.GraphModule))
    return [node for part in parts for node in part.graph.nodes]


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]
