"""Exported models as single files, and where an output may be written."""

from pathlib import Path

from safetensors.torch import save

from fedunlearn.core.schema import Schema
from fedunlearn.core.task import task_of
from fedunlearn.errors import Refused
from fedunlearn.serving.exporting import program
from fedunlearn.serving.served import Served
from fedunlearn.standalone.answers import as_cell as as_cell


def check_target(path: Path, *suffixes: str, otherwise: str = "") -> None:
    if path.suffix.lower() not in suffixes:
        raise Refused(f"cannot write {path}: its name must end in {' or '.join(suffixes)}{otherwise}.")
    if not path.absolute().parent.is_dir():
        raise Refused(f"cannot write {path}: there is no folder {path.parent}.")


def names_a_folder(path: str | Path) -> bool:
    """Say whether an export is meant to be a folder.

    >>> names_a_folder("out/v1.2/"), names_a_folder("out/model"), names_a_folder("out/model.onnx")
    (True, True, False)
    """
    return str(path).endswith("/") or not Path(path).suffix or Path(path).is_dir()


def safetensors_bytes(model: Served, schema: Schema) -> bytes:
    tensors = {name: tensor.clone() for name, tensor in model.tensors.items()}  # tied weights share memory
    return save(tensors, metadata=program.about(schema))


def export(path: Path, model: Served, schema: Schema) -> None:
    if path.suffix.lower() == ".safetensors":
        path.write_bytes(safetensors_bytes(model, schema))
        return
    if schema.generates:
        raise Refused(f"cannot write {path}: a language model is no single program. Export a folder.")
    module, task = model.module(), task_of(schema)
    module.register_forward_hook(lambda _, __, outputs: task.exported(outputs))
    path.write_bytes(program.as_bytes(program.trace(path, module, schema), schema))
