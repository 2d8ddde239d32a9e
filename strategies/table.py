"""The strategies by the name that the setting `strategy` gives them."""

from fedunlearn.ledger.folder import RunFolder
from strategies.averaging import Averaging
from strategies.base import RunStrategy
from strategies.purge.strategy import Distillation

# Any other name is a server rule, and those all average over rounds.
STRATEGIES: dict[str, type[RunStrategy]] = {"purge": Distillation}


def strategy_named(name: str) -> type[RunStrategy]:
    return STRATEGIES.get(name, Averaging)


def strategy_of(folder: RunFolder) -> type[RunStrategy]:
    return strategy_named(folder.settings.strategy)
