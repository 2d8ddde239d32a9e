"""Which strategy a run's settings name."""

from typing import cast

from fedunlearn.methods import table
from fedunlearn.settings.definition import Settings
from fedunlearn.strategies.averaging import Averaging
from fedunlearn.strategies.base import RunStrategy


def strategy_of(settings: Settings) -> type[RunStrategy]:
    return (
        Averaging if settings.averages else cast(type[RunStrategy], table.part(table.STRATEGIES[settings.strategy][0]))
    )
