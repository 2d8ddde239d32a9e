"""Train federated models and make them forget. Names are imported on first use, so commands start quickly."""

import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedunlearn.errors import FedUnlearnError, NotFound, Refused

if TYPE_CHECKING:
    from fedunlearn.clients.identity import identify, kept_rows
    from fedunlearn.online import LMCleaner
    from fedunlearn.service.client import Client
    from fedunlearn.simulations.run import Run
    from fedunlearn.simulations.studies.comparing import compare
    from fedunlearn.simulations.training import train
    from fedunlearn.storage.request import Request as Receipt
    from fedunlearn.storage.status import Status
    from fedunlearn.strategies.unlearners.rivals.base import Lab, Rival
    from fedunlearn.strategies.wrapped.wrapper import wrap

# In a checkout, `strategies`, `clients` and `simulations` lie beside this folder, which has links to them. A Flower
# bundle keeps no links.
if not Path(__file__).with_name("strategies").is_dir():
    __path__.append(str(Path(__file__).parents[1]))

_EXPORTS = {
    "Client": "service.client:Client",
    "LMCleaner": "online:LMCleaner",
    "Receipt": "storage.request:Request",
    "Lab": "strategies.unlearners.rivals.base:Lab",
    "Rival": "strategies.unlearners.rivals.base:Rival",
    "compare": "simulations.studies.comparing:compare",
    "Run": "simulations.run:Run",
    "Status": "storage.status:Status",
    "identify": "clients.identity:identify",
    "kept_rows": "clients.identity:kept_rows",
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
    "kept_rows",
    "train",
    "wrap",
]


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'fedunlearn' has no attribute '{name}'")
    return pkgutil.resolve_name(f"{__name__}.{_EXPORTS[name]}")
