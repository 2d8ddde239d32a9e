"""The strategies by the name that the setting `strategy` gives them."""

from fedunlearn.ledger.folder import RunFolder
from strategies.averaging import Averaging
from strategies.base import RunStrategy

# Any other name is a server rule, and those all average over rounds.
STRATEGIES: dict[str, type[RunStrategy]] = {}


def strategy_named(name: str) -> type[RunStrategy]:
    return STRATEGIES.get(name, Averaging)


def strategy_of(folder: RunFolder) -> type[RunStrategy]:
    return strategy_named(folder.settings.strategy)
