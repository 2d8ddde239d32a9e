"""The files that a run's models and functions are made of. Sites get them in their bundles, and can read them first."""

import ast
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from fedunlearn.errors import Refused
from fedunlearn.settings.definition import Settings
from fedunlearn.settings.loading import Experiment
from fedunlearn.system import plugins

CODE, PRETRAINED = "code", "pretrained-model"
LEFT_OUT = shutil.ignore_patterns("__pycache__", ".git")


def pretrained_folder(settings: Settings) -> Path | None:
    """Say where the server keeps the model's pretrained weights, if they are not from a hub."""
    folder = Path(settings.model.pretrained)
    return folder if folder.is_absolute() else None


def gather(folder: Path, experiment: Experiment, extra: Sequence[Path]) -> None:
    """Copy the modules of a run's models and functions, what they import from the experiment's folder, and `extra`.

    Nothing else is taken, since that folder often holds data.
    """
    settings, home = experiment.settings, experiment.home.resolve()
    names = [*settings.site_code, settings.data.test or ""]
    files = _modules([name.partition(":")[0] for name in names if ":" in name], home)
    for path in (path.resolve() for path in extra):
        if not path.exists() or home not in path.parents:
            raise Refused(f"--include takes files and folders inside the experiment's folder, {home}, not {path}.")
        files.update(file for file in (path, *path.rglob("*")) if file.is_file())
    folder.mkdir()
    for file in files:
        (folder / file.relative_to(home)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / file.relative_to(home))
    if weights := pretrained_folder(settings):
        shutil.copytree(weights, folder / PRETRAINED, ignore=LEFT_OUT)
    for name in ("" if settings.model.pretrained else settings.model.name, settings.local.loss, settings.local.train):
        if name and ":" in name:
            _require_loadable(name, folder)


def _modules(names: list[str], home: Path) -> set[Path]:
    found: set[Path] = set()
    while names:
        top = names.pop().partition(".")[0]
        sources = {*home.glob(f"{top}.py"), *(home / top).rglob("*.py")} - found if top.isidentifier() else set()
        found |= sources
        names += [name for source in sources for name in _imports(source)]
    return found


def _imports(source: Path) -> Iterator[str]:
    try:
        tree = ast.parse(source.read_bytes(), source.name)
    except (SyntaxError, ValueError) as error:
        raise Refused(f"{source} is not valid Python: {error}.") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module


def _require_loadable(name: str, folder: Path) -> None:
    try:
        plugins.load(name, folder)
    except Refused as error:
        cause = f"{type(error.__cause__).__name__}: {error.__cause__}"
        raise Refused(f'sites could not load "{name}": {cause}. Name any file it needs with --include.') from None
