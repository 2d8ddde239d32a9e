"""From waiting requests to signed receipts: unlearn, publish, scrub, sign.

A crash before the publishing transaction leaves the request to be done from the start. A crash after it leaves
only the scrubbing and the signature, and both can be repeated.
"""

import itertools
import json
import logging
import time
from collections.abc import Sequence

from flwr.serverapp import Grid

from fedunlearn.errors import FedUnlearnError
from fedunlearn.ledger import receipts
from fedunlearn.ledger.folder import RunFolder
from fedunlearn.ledger.request import Request, Target, now
from fedunlearn.ledger.store import client_source
from strategies.base import RunStrategy
from strategies.calls import NoClientAnswered
from strategies.publishing import publish
from strategies.unlearners.base import Candidate
from strategies.unlearners.table import UNLEARNERS, choose

logger = logging.getLogger("fedunlearn")


def serve_waiting(strategy: RunStrategy, grid: Grid) -> None:
    folder = strategy.folder
    while waiting := folder.requests.waiting():
        batch = [waiting[0], *itertools.takewhile(lambda other: _share(waiting[0], other), waiting[1:])]
        started = time.perf_counter()
        if batch[0].model_after is None:
            batch = _apply(strategy, grid, batch)
        _close(folder, batch, started)


def follow_up(strategy: RunStrategy, grid: Grid) -> None:
    """Replay and check the erasures that were made with nobody online, if anybody now answers."""
    folder, started = strategy.folder, time.perf_counter()
    batch = [
        Request(action="follow-up", state="running", refers_to=r.id, run=r.run, target=r.target, method=r.method,
                asked_by=r.asked_by, details=r.details)
        for r in folder.standing().unchecked
    ]  # fmt: skip
    earliest = min(batch, key=lambda request: request.details["from_round"])
    try:
        batch = _publish(folder, batch, UNLEARNERS[str(earliest.method)].unlearn(strategy, grid, earliest), started)
    except NoClientAnswered:
        folder.store.sweep()
        return
    except FedUnlearnError as error:
        batch = [request.but(error=str(error), details={}) for request in batch]
    _close(folder, batch, started)


def _share(first: Request, other: Request) -> bool:
    """Whether one piece of work answers both."""
    kinds = [(r.action, r.method, r.by_default, r.replay, r.model_after) for r in (first, other)]
    return kinds[0] == kinds[1] and bool(first.target.whole_clients and other.target.whole_clients)


def _apply(strategy: RunStrategy, grid: Grid, batch: Sequence[Request]) -> list[Request]:
    folder, started = strategy.folder, time.perf_counter()
    with folder.database.transaction():
        batch = [folder.requests.save(request.but(state="running")) for request in batch]
    joint = batch[0]
    if len(batch) > 1:
        joint = joint.but(target=Target(clients=[c for request in batch for c in request.target.whole_clients]))
    try:
        joint = choose(folder, joint)  # again, as the window may have moved since it was accepted
        candidate = UNLEARNERS[str(joint.method)].unlearn(strategy, grid, joint)
        return _publish(folder, [request.but(method=joint.method) for request in batch], candidate, started)
    except FedUnlearnError as error:
        return [request.but(error=str(error), guarantee=None) for request in batch]


def _publish(folder: RunFolder, batch: Sequence[Request], candidate: Candidate, started: float) -> list[Request]:
    erased = [client_source(client) for request in batch for client in request.target.whole_clients]
    with folder.database.transaction():
        outcome = {
            "guarantee": candidate.guarantee,
            "client_rounds": candidate.client_rounds,
            "details": dict(candidate.details),
            "model_before": folder.database.fact("served")["sha256"],
        }
        outcome["model_after"] = publish(folder, candidate.staged, erased)
        return [folder.requests.save(r.but(**outcome, seconds=time.perf_counter() - started)) for r in batch]


def _close(folder: RunFolder, batch: Sequence[Request], started: float) -> None:
    folder.store.sweep()
    for request in batch:
        for client in () if request.error else request.target.whole_clients:
            folder.drop_site(client)
    key = receipts.signing_key(folder.path)
    with folder.database.transaction():
        for request in batch:
            seconds = round(max(time.perf_counter() - started, request.seconds or 0), 3)
            closed = request.but(state="failed" if request.error else "done", seconds=seconds, finished_at=now())
            receipt = folder.requests.save(receipts.sign(closed, folder.database.fact("head") or receipts.FIRST, key))
            folder.database.set_fact("head", receipts.digest(json.loads(receipt.model_dump_json())))
            logger.debug("Request %s is %s.", receipt.id, receipt.state)
