"""Train federated models and make them forget. Names are imported on first use, so commands start quickly."""

import importlib
from typing import TYPE_CHECKING, Any

from fedunlearn.errors import FedUnlearnError, NotFound, Refused

if TYPE_CHECKING:
    from clients.identity import identify
    from fedunlearn.ledger.request import Request as Receipt
    from fedunlearn.ledger.status import Status
    from fedunlearn.lmcleaner.steps import LMCleaner
    from fedunlearn.service.client import Client
    from simulations.run import Run
    from simulations.studies.comparing import compare
    from simulations.training import train
    from strategies.unlearners.rivals.base import Lab, Rival
    from strategies.wrapped.wrapper import wrap

_EXPORTS = {
    "Client": "fedunlearn.service.client:Client",
    "LMCleaner": "fedunlearn.lmcleaner.steps:LMCleaner",
    "Receipt": "fedunlearn.ledger.request:Request",
    "Lab": "strategies.unlearners.rivals.base:Lab",
    "Rival": "strategies.unlearners.rivals.base:Rival",
    "compare": "simulations.studies.comparing:compare",
    "Run": "simulations.run:Run",
    "Status": "fedunlearn.ledger.status:Status",
    "identify": "clients.identity:identify",
    "wrap": "strategies.wrapped.wrapper:wrap",
    "project_client": "simulations.flower_app:client_app",
    "project_server": "simulations.flower_app:project_server",
    "train": "simulations.training:train",
}

__all__ = [
    "Client",
    "FedUnlearnError",
    "LMCleaner",
    "Lab",
    "NotFound",
    "Receipt",
    "Refused",
    "Rival",
    "Run",
    "Status",
    "compare",
    "identify",
    "train",
    "wrap",
]


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'fedunlearn' has no attribute '{name}'")
    module, _, attribute = _EXPORTS[name].partition(":")
    return getattr(importlib.import_module(module), attribute)
