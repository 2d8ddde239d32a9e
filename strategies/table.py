"""Which strategy a run's settings name."""

from typing import cast

from fedunlearn.methods import table
from fedunlearn.settings.definition import Settings
from fedunlearn.strategies.averaging import Averaging
from fedunlearn.strategies.base import RunStrategy


def strategy_of(settings: Settings) -> type[RunStrategy]:
    own = table.STRATEGIES.get(settings.strategy)
    return cast(type[RunStrategy], table.part(own[0])) if own else Averaging
