"""Which strategy a run has."""

from typing import cast

from fedunlearn.methods import table
from fedunlearn.settings.definition import Settings
from fedunlearn.storage.app import App
from fedunlearn.storage.folder import RunFolder
from fedunlearn.strategies.averaging import Averaging
from fedunlearn.strategies.base import RunStrategy


def strategy_of(settings: Settings) -> type[RunStrategy]:
    own = table.STRATEGIES.get(settings.strategy)
    return cast(type[RunStrategy], table.part(own[0])) if own else Averaging


def strategy_for(folder: RunFolder) -> RunStrategy:
    """Make a run's strategy, in a process that is not a wrapped app's own."""
    if App.of(folder):
        from fedunlearn.strategies.replay.strategy import AppStrategy  # Flower's older API is slow to import

        return AppStrategy(folder)
    return strategy_of(folder.settings)(folder)
