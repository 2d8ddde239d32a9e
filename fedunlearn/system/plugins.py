"""Users' own code, named as `module:function`.

A module that the caller could import itself is imported as usual. Any other module of a project's folder stands in
`sys.modules` only while a library call lasts, so two projects and the caller may each have a `model.py`.
"""

import importlib
import inspect
import sys
import threading
from annotationlib import Format
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from fedunlearn.errors import Refused

Modules = dict[str, ModuleType]
_lock, _calls = threading.RLock(), 0
_projects: dict[Path, Modules] = defaultdict(dict)
_imported: dict[tuple[Path, str], ModuleType] = {}
_displaced: dict[str, ModuleType | None] = {}
"""What the caller had under each name that a project's module now has."""
_active: Path | None = None


def signature(function: Callable[..., object]) -> inspect.Signature:
    """Read a user's function's parameters. Its annotations may name what only a type checker imports."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def load(name: str, home: Path) -> Any:
    """Import `module:attribute`, looking in the experiment's folder first."""
    module, _, attribute = name.partition(":")
    try:
        with _lock:
            _activate(home)
            if sys.modules.get(module) is not _imported.get((home, module), False):
                _imported[home, module] = _import(module, home)
            return getattr(_imported[home, module], attribute)
    except Exception as error:
        raise Refused(f'cannot load "{name}" from {home}: {type(error).__name__}: {error}') from error


@contextmanager
def library_call() -> Iterator[None]:
    """Give the caller its own modules back once the last call that is under way has ended."""
    global _calls
    with _lock:
        _calls += 1
    try:
        yield
    finally:
        with _lock:
            _calls -= 1
            if not _calls:
                _activate(None)


def _import(module: str, home: Path) -> ModuleType:
    importlib.invalidate_caches()
    top = module.partition(".")[0]
    found, loaded = PathFinder.find_spec(top, [str(home)]), sys.modules.get(top)
    if found and found.origin and loaded and getattr(loaded, "__file__", None) != found.origin:
        for name in [name for name in sys.modules if name.partition(".")[0] == top]:
            _displaced.setdefault(name, sys.modules.pop(name))
    before = set(sys.modules)
    sys.path.insert(0, str(home))
    try:
        return importlib.import_module(module)
    finally:
        sys.path.remove(str(home))
        for name in sys.modules.keys() - before:
            if name in _displaced or _only_in(home, name.partition(".")[0]):
                _displaced.setdefault(name, None)
                _projects[home][name] = sys.modules[name]


def _only_in(home: Path, package: str) -> bool:
    """Say whether a package was imported from `home`, where the caller's own import would not look for it."""
    ours = PathFinder.find_spec(package, [str(home)])
    if not ours or ours.origin != getattr(sys.modules.get(package), "__file__", None):
        return False
    theirs = PathFinder.find_spec(package)
    return not theirs or Path(theirs.origin or "").resolve() != Path(ours.origin or "").resolve()


def _activate(home: Path | None) -> None:
    """Put one project's modules into `sys.modules`, or none."""
    global _active
    if home == _active:
        return
    while _displaced:
        name, theirs = _displaced.popitem()
        sys.modules.pop(name, None)
        sys.modules.update({name: theirs} if theirs else {})
    for name, ours in _projects[home].items() if home else ():
        _displaced[name], sys.modules[name] = sys.modules.get(name), ours
    _active = home
