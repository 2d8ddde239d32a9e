"""Accepting or refusing a request. Any process may: it needs the ledger, not the lock."""

from typing import get_args

from fedunlearn.errors import NotFound, Refused, suggest
from fedunlearn.ledger.folder import RunFolder
from fedunlearn.ledger.request import Guarantee, Request, Target
from fedunlearn.ledger.standing import Standing
from strategies.unlearners.table import choose

STRENGTH = get_args(Guarantee).index


def accept(folder: RunFolder, asked: Request) -> Request:
    """Put a request on disk, which bars its target; or return the one in force that already answers it."""
    with folder.database.transaction():
        request = consider(folder, asked)
        return folder.requests.save(request) if request.id == asked.id else request


def consider(folder: RunFolder, asked: Request) -> Request:
    """What `accept` would return, with nothing written."""
    standing = folder.standing()
    _check_target(folder, standing, asked.target)
    request = asked.but(run=folder.brief.run, by_default=asked.method is None)
    if request.by_default and (earlier := _answered(standing, request.but(guarantee="approximate"))):
        return earlier
    request = choose(folder, request)
    return _answered(standing, request) or request


def _check_target(folder: RunFolder, standing: Standing, target: Target) -> None:
    for client in target.clients or ():
        if client not in standing.states:
            raise NotFound(
                f'no client "{client}" in {folder.path.name}.{suggest(client, standing.states)} '
                f"`fedunlearn status` lists all {len(standing.states)}."
            )
    if standing.eligible <= set(target.whole_clients):
        raise Refused(
            f"without {target} no client with data would be left, and so no model. "
            "To forget the last client, delete the run folder."
        )


def _answered(standing: Standing, request: Request) -> Request | None:
    """The request in force that completed this target, with a guarantee at least as strong."""
    missing = request.target.items
    for earlier in standing.in_force:
        if earlier.state != "failed" and STRENGTH(earlier.guarantee) >= STRENGTH(request.guarantee):
            missing -= earlier.target.items
            if not missing:
                return earlier
    return None
