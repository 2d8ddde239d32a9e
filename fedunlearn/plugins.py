"""Users' own code, named as `module:function`."""

import importlib
import sys
from functools import lru_cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from fedunlearn.errors import Refused


def load(name: str, home: Path) -> Any:
    """Import `module:attribute`, looking in the experiment's folder first."""
    module, _, attribute = name.partition(":")
    importlib.invalidate_caches()
    _drop_namesake(module.partition(".")[0], home)
    sys.path.insert(0, str(home))
    try:
        return getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise Refused(f'cannot load "{name}" from {home}: {type(error).__name__}: {error}') from error
    finally:
        sys.path.remove(str(home))


def _drop_namesake(package: str, home: Path) -> None:
    """Two experiments in one process may each have a `model.py`."""
    found, loaded = PathFinder.find_spec(package, [str(home)]), sys.modules.get(package)
    if found and found.origin and loaded and getattr(loaded, "__file__", None) != found.origin:
        for name in [name for name in sys.modules if name.partition(".")[0] == package]:
            del sys.modules[name]


load_once = lru_cache(maxsize=16)(load)
"""For functions that are looked up for each task."""
