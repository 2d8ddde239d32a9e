"""The files that a user's `module:function` model is made of, for sites to read before they run them."""

import ast
from collections.abc import Iterator, Sequence
from pathlib import Path

from fedunlearn.errors import Refused

CODE = "code"


def collect(model: str, home: Path, extra: Sequence[Path]) -> dict[Path, bytes]:
    """The model's module, what that imports from `home`, and `extra`, each under its path from `home`.

    Nothing else is taken, since an experiment's folder often holds data.
    """
    found: set[Path] = set()
    names = [model.partition(":")[0]] if ":" in model else []
    while names:
        top = names.pop().partition(".")[0]
        sources = {*home.glob(f"{top}.py"), *(home / top).rglob("*.py")} - found if top.isidentifier() else set()
        found |= sources
        names += [name for source in sources for name in _imports(source)]
    for path in (path.absolute() for path in extra):
        if not path.exists() or not path.is_relative_to(home) or ".." in path.relative_to(home).parts:
            raise Refused(f"--include takes files and folders inside the experiment's folder, {home}, not {path}.")
        found.update(file for file in (path, *path.rglob("*")) if file.is_file())
    return {path.relative_to(home): path.read_bytes() for path in found}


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
