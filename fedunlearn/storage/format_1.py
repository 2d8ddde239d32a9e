"""Reading a run folder of format 1, and checking its ledger, which has no seal."""

from collections.abc import Iterator, Sequence
from typing import Any

from fedunlearn.methods.table import FORMAT_1_DEFAULTS
from fedunlearn.settings.definition import Settings
from fedunlearn.storage.database import Database
from fedunlearn.storage.request import Request


def upgrade(config: dict[str, Any]) -> None:
    """Bring the stored config up to date, in place."""
    config["data"]["encoder_version"] = 1
    for (section, key), (old, new) in FORMAT_1_DEFAULTS.items():
        if config["settings"][section][key] == old:
            config["settings"][section][key] = new


def problems(database: Database, settings: Settings, requests: Sequence[Request]) -> Iterator[str]:
    if any(request.settings_sha256 for request in requests):
        yield "the ledger has no seal, but its receipts were made with one."
    applied = [request for request in requests if request.model_after]
    if not applied or any(request.state == "running" for request in requests):
        return
    last, served = applied[-1], database.fact("served") or {}
    rounds, other = served.get("rounds", 0), served.get("sha256") != last.model_after
    # A restore goes back in rounds, and a run that does not average counts none.
    if other and last.action != "restore" and settings.averages and rounds <= (last.round or 0):
        yield f"the served model is not the one that receipt {last.id} gives."
