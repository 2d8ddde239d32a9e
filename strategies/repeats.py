"""Requests whose target earlier ones have dealt with. Each gets a receipt for what it asked, and for nothing else."""

from typing import get_args

from fedunlearn.ledger.request import Guarantee, Request
from fedunlearn.ledger.standing import Standing
from strategies.unlearners.choice import OPTIONS

STRENGTH = get_args(Guarantee).index


def repeated(standing: Standing, request: Request) -> Request | None:
    """The request in force that is the same: for this very target, with these options, and at least as strong."""
    for earlier in standing.in_force:
        if earlier.state == "failed" or earlier.target != request.target:
            continue
        if STRENGTH(earlier.guarantee) < STRENGTH(request.guarantee):
            continue
        if request.guarantee == earlier.guarantee == "none" and earlier.method != request.method:
            continue
        if (sequel := standing.sequel_of(earlier)) and sequel.action == "restore":
            continue  # about to be lifted
        if (earlier is standing.held) != bool(request.hold):
            continue  # one of the two erases the disk, and the other does not
        if all(getattr(request, name) in (None, getattr(earlier, name)) for name in OPTIONS):
            return earlier
    return None


def covering(standing: Standing, request: Request) -> list[Request]:
    """The erasures that leave it nothing to do, weakest first; or none, where there is work."""
    found = sorted(standing.covering(request), key=lambda earlier: STRENGTH(earlier.guarantee))
    if not found or STRENGTH(found[0].guarantee) < STRENGTH(request.guarantee):
        return []
    return [] if found[0].guarantee != "exact" and request.asks_for_work else found
