"""The unlearners that the table of methods lists, and those that a comparison adds."""

from pathlib import Path
from typing import Any

from fedunlearn.errors import Refused, suggest
from fedunlearn.methods import table
from fedunlearn.strategies.unlearners.base import Unlearner
from fedunlearn.strategies.unlearners.rivals.base import Rival
from fedunlearn.system import plugins

UNLEARNERS: list[Unlearner[Any]] = [table.part(name)() for name in table.UNLEARNERS]
BUILT_IN = tuple(dict.fromkeys(method.name for method in UNLEARNERS))


def register(method: str, home: Path) -> str:
    """Resolve a method's name. A `module:Class` is added for this process; no request can name one that way."""
    if method in BUILT_IN:
        return method
    if ":" not in method:
        raise Refused(
            f'unknown method "{method}".{suggest(method, BUILT_IN)} Use {", ".join(BUILT_IN)} or module:Class.'
        )
    kind = plugins.load(method, home)
    if not (isinstance(kind, type) and issubclass(kind, Rival)) or kind.__abstractmethods__:
        raise Refused(f'"{method}" must be a subclass of fedunlearn.Rival with a method `forget`.')
    if getattr(kind, "name", "none") in BUILT_IN:
        raise Refused(f'"{method}" needs a `name` of its own.')
    UNLEARNERS[:] = [*(other for other in UNLEARNERS if other.name != kind.name), kind()]
    return kind.name
