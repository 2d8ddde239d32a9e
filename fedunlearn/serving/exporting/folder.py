"""Writing all that is needed to predict from raw input without FedUnlearn."""

import json
import shutil
from pathlib import Path

from torch import Tensor, nn

from fedunlearn import standalone
from fedunlearn.core import state_dicts
from fedunlearn.core.schema import Schema, Tokens
from fedunlearn.core.task import Task
from fedunlearn.errors import Refused
from fedunlearn.serving.exporting import huggingface, placing, program, readme
from fedunlearn.serving.served import Served, current
from fedunlearn.settings.run_config import RunConfig
from fedunlearn.standalone import contents
from fedunlearn.standalone.schema import Reading
from fedunlearn.storage.folder import RunFolder

HERE = "."
"""In an export's schema, where its tokenizer or its image processor is."""


class Predicting(nn.Module):
    """A model that gives what `predict` returns."""

    def __init__(self, model: nn.Module, task: Task) -> None:
        super().__init__()
        self.model, self._task = model, task

    def forward(self, x: Tensor) -> Tensor:
        return self._task.predictions(self.model(x).float())


def export_folder(folder: RunFolder, target: Path) -> Served:
    """Export the served model, and give the one that was exported."""
    placing.check(target := target.resolve())
    with folder.database.transaction(write=False):
        model, config, erasures = current(folder), folder.config, _erasures(folder)
    with placing.draft(folder, target) as written:
        _write(written, target, model, config)
        placing.sync(written)
        with folder.database.transaction(write=False):  # it holds off an erasure until the folder can be found
            if _erasures(folder) != erasures:
                raise Refused(f"{target} was not written, as an erasure has just replaced the model. Export it again.")
            placing.move(written, target)
    return model


def _erasures(folder: RunFolder) -> list[tuple[str, str]]:
    return [(r.id, r.state) for r in folder.requests.all() if r.erases_disk and r.model_after]


def _write(path: Path, target: Path, model: Served, config: RunConfig) -> None:
    schema = _without_paths(config.data)
    origin = {"run": config.run, "round": model.rounds, "model_sha256": state_dicts.sha256(model.tensors)}
    if schema.generates:
        huggingface.save(path, model.module(), config.settings.model.pretrained, schema)
        texts = {"README.md": readme.language_page(origin, schema)}
    else:
        encoders = _write_predictor(path, target, model, config)
        texts = {
            "predict.py": readme.SCRIPT,
            "README.md": readme.page(origin, schema, bool(model.details.get("suppressions")), encoders),
            "requirements.txt": readme.requirements(schema, bool(encoders)),
        }
    for name, text in texts.items():
        (path / name).write_text(text, "utf-8")
    files = sorted(filter(Path.is_file, path.rglob("*")))
    for file in files:  # safetensors makes its own readable by their owner alone
        shutil.copymode(path / "README.md", file)
    about = {
        contents.MARK: contents.FORMAT,
        **origin,
        "batch": config.task.batch,
        "schema": schema.model_dump(mode="json", exclude={"source_sha256", "empty"}),
        "data": {name: getattr(config.settings.data, name) for name in vars(Reading) if not name.startswith("_")},
        "files": {file.relative_to(path).as_posix(): contents.sha256(file) for file in files},
    }
    (path / contents.FILE).write_text(json.dumps(about, indent=1))


def _write_predictor(path: Path, target: Path, model: Served, config: RunConfig) -> int:
    """Write the program and the code that reads its input, and count the pretrained encoders that go with them."""
    module, schema = Predicting(model.module(), config.task).eval(), _without_paths(config.data)
    (path / contents.MODEL).write_bytes(program.as_bytes(program.trace(target, module, schema), schema))
    program.check(target, path / contents.MODEL, module, schema, config.task.batch)
    (package := path / "standalone").mkdir()
    for source in Path(standalone.__file__).parent.glob("*.py"):
        shutil.copyfile(source, package / source.name)
    pretrained = config.settings.model.pretrained
    return huggingface.save(path, module, pretrained, schema) if pretrained else 0


def _without_paths(schema: Schema) -> Schema:
    tokens = schema.tokens and Tokens(tokenizer=schema.tokens.tokenizer and HERE)
    return schema.model_copy(update={"tokens": tokens, "processor": schema.processor and HERE})
