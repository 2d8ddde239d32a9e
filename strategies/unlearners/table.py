"""The methods, in the order in which a request that names none tries them."""

from pathlib import Path
from typing import Any

from fedunlearn import plugins
from fedunlearn.errors import Refused, suggest
from strategies.unlearners.base import Unlearner
from strategies.unlearners.fedup import FedUP
from strategies.unlearners.lmcleaner.method import LMCleaner
from strategies.unlearners.purge import Purge
from strategies.unlearners.purge_retrain import RetrainEnsemble
from strategies.unlearners.retrain import Retrain
from strategies.unlearners.rivals.base import Rival
from strategies.unlearners.rivals.federaser import FedEraser
from strategies.unlearners.rivals.fedosd import FedOSD
from strategies.unlearners.rivals.fedquit import FedQUIT
from strategies.unlearners.rivals.fine_tune import FineTune
from strategies.unlearners.rivals.negation import NoT
from strategies.unlearners.rivals.nothing import Nothing
from strategies.unlearners.rivals.pga import PGA

UNLEARNERS: list[Unlearner[Any]] = [
    LMCleaner(),
    FedUP(),
    Retrain(),
    Purge(),
    RetrainEnsemble(),
    Nothing(),
    FineTune(),
    FedEraser(),
    NoT(),
    PGA(),
    FedOSD(),
    FedQUIT(),
]
BUILT_IN = tuple(dict.fromkeys(method.name for method in UNLEARNERS))


def register(method: str, home: Path) -> str:
    """A method's name. One given as `module:Class` is added for this process; no request can name one that way."""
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
