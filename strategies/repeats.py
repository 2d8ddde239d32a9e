"""Requests whose target earlier ones have answered. Each gets a receipt for what it asked, and for nothing else."""

from typing import get_args

from fedunlearn.storage.exclusions import Exclusions
from fedunlearn.storage.request import Guarantee, Request

STRENGTH = get_args(Guarantee).index


def repeated(exclusions: Exclusions, request: Request) -> Request | None:
    """Find the same request in force: for this very target, with these options, and at least as strong."""
    for earlier in exclusions.in_force:
        if earlier.state == "failed" or earlier.target != request.target:
            continue
        if STRENGTH(earlier.guarantee) < STRENGTH(request.guarantee):
            continue
        if request.guarantee == earlier.guarantee == "none" and earlier.method != request.method:
            continue
        if (related := exclusions.related_to(earlier)) and related.action == "restore":
            continue  # about to be lifted
        if (earlier is exclusions.held) != bool(request.hold):
            continue  # one of the two erases the disk, and the other does not
        if request.reference not in (None, earlier.reference) and not earlier.reversible:
            continue  # each ticket gets a receipt of its own
        if request.options.items() <= earlier.options.items():
            return earlier
    return None


def covering(exclusions: Exclusions, request: Request) -> list[Request]:
    """Find the erasures that leave a request nothing to do, weakest first; or none, where there is work."""
    found = sorted(exclusions.covering(request), key=lambda earlier: STRENGTH(earlier.guarantee))
    if not found or STRENGTH(found[0].guarantee) < STRENGTH(request.guarantee):
        return []
    return [] if found[0].guarantee != "exact" and request.asks_for_work else found
