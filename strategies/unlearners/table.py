"""The methods, in the order in which a request that names none tries them."""

from typing import Any

from strategies.unlearners.base import Unlearner
from strategies.unlearners.fedup import FedUP
from strategies.unlearners.lmcleaner.method import LMCleaner
from strategies.unlearners.purge import Purge
from strategies.unlearners.purge_retrain import RetrainEnsemble
from strategies.unlearners.retrain import Retrain

UNLEARNERS: list[Unlearner[Any]] = [
    LMCleaner(),
    FedUP(),
    Retrain(),
    Purge(),
    RetrainEnsemble(),
]
