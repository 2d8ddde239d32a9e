"""What can be checked of a format 1 ledger, which has no seal, before it is given one."""

from collections.abc import Iterator, Sequence

from fedunlearn.ledger.database import Database
from fedunlearn.ledger.manifest import Manifest
from fedunlearn.ledger.request import Request


def problems(database: Database, manifest: Manifest, requests: Sequence[Request]) -> Iterator[str]:
    if any(request.settings_sha256 for request in requests):
        yield "the ledger has no seal, but its receipts were made with one."
    applied = [request for request in requests if request.model_after]
    if not applied or any(request.state == "running" for request in requests):
        return
    last, served = applied[-1], database.fact("served") or {}
    rounds, other = served.get("rounds", 0), served.get("sha256") != last.model_after
    # A restore goes back in rounds, and a purge run that trains on does not count any.
    if (
        other
        and last.action != "restore"
        and manifest.brief.settings.strategy != "purge"
        and rounds <= (last.round or 0)
    ):
        yield f"the served model is not the one that receipt {last.id} gives."
