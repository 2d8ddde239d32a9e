"""Train federated models and make them forget. Names are imported on first use, so commands start quickly."""

import importlib
from typing import TYPE_CHECKING, Any

from fedunlearn.errors import FedUnlearnError, NotFound, Refused

if TYPE_CHECKING:
    from fedunlearn.ledger.request import Request as Receipt
    from fedunlearn.ledger.status import Status
    from fedunlearn.lmcleaner.steps import LMCleaner
    from fedunlearn.service.client import Client
    from simulations.run import Run
    from simulations.training import train

_EXPORTS = {
    "Client": "fedunlearn.service.client:Client",
    "LMCleaner": "fedunlearn.lmcleaner.steps:LMCleaner",
    "Receipt": "fedunlearn.ledger.request:Request",
    "Run": "simulations.run:Run",
    "Status": "fedunlearn.ledger.status:Status",
    "train": "simulations.training:train",
}

__all__ = ["Client", "FedUnlearnError", "LMCleaner", "NotFound", "Receipt", "Refused", "Run", "Status", "train"]


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'fedunlearn' has no attribute '{name}'")
    module, _, attribute = _EXPORTS[name].partition(":")
    return getattr(importlib.import_module(module), attribute)
