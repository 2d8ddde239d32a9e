"""From waiting requests to signed receipts: unlearn, publish, scrub, sign.

A crash before the publishing transaction leaves the request to be done from the start. A crash after it leaves only
the scrubbing and the signature, and both can be repeated.
"""

import itertools
import json
import logging
import sqlite3
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from flwr.serverapp import Grid

from fedunlearn.errors import FedUnlearnError, Refused
from fedunlearn.ledger import receipts
from fedunlearn.ledger.folder import REPORT, RunFolder
from fedunlearn.ledger.request import ERASING, Request, Target, now
from fedunlearn.ledger.store import rows_source
from strategies.base import RunStrategy
from strategies.calls import NoClientAnswered, require_rows
from strategies.publishing import publish, withdraw
from strategies.unlearners.base import Candidate
from strategies.unlearners.choice import OPTIONS, available, choose, unlearner

logger = logging.getLogger("fedunlearn")

HELD = "Nothing has been erased from disk: the old state is on hold until this request is committed or restored."


def serve_waiting(strategy: RunStrategy, grid: Grid) -> None:
    folder, erased = strategy.folder, False
    while waiting := folder.requests.waiting():
        batch = [waiting[0], *itertools.takewhile(lambda other: _share(waiting[0], other), waiting[1:])]
        started = time.perf_counter()
        if batch[0].model_after is None:
            batch = _apply(strategy, grid, batch)
        _close(folder, batch, started)
        erased |= batch[0].guarantee in ERASING and not batch[0].error
    if erased:
        _mend(strategy, grid)


def follow_up(strategy: RunStrategy, grid: Grid) -> None:
    """Replay and check the erasures that were made with nobody online, if enough clients now answer."""
    folder, started = strategy.folder, time.perf_counter()
    owed = folder.standing().unchecked
    batch = _follow_ups(owed)
    earliest = batch[0].but(details=min((r.details for r in owed), key=lambda details: details["from_round"]))
    try:
        batch = _publish(folder, batch, unlearner(folder, earliest.method).unlearn(strategy, grid, earliest), started)
    except NoClientAnswered:
        folder.store.sweep()
        return
    except FedUnlearnError as error:
        batch = [request.but(error=str(error)) for request in batch]
    _close(folder, batch, started)
    _mend(strategy, grid)


def after_training(strategy: RunStrategy, grid: Grid) -> None:
    for method in available(strategy.folder).values():
        _unasked(strategy, grid, method.after_training)


def _mend(strategy: RunStrategy, grid: Grid) -> None:
    """An erasure must not lift a suppression. While training goes on, the mending waits for its end."""
    done, planned = strategy.progress()
    for method in available(strategy.folder).values() if done >= planned else ():
        try:
            _unasked(strategy, grid, method.mend)
        except FedUnlearnError as error:
            logger.warning("What the erasure outdated of %s could not be made again: %s", method.name, error)


def _unasked(strategy: RunStrategy, grid: Grid, work: Callable[[Any, Grid], Candidate | None]) -> None:
    folder, started = strategy.folder, time.perf_counter()
    if (candidate := work(strategy, grid)) is None:
        return
    if batch := _follow_ups(map(folder.requests.get, candidate.follows_up)):
        _close(folder, _publish(folder, batch, candidate, started), started)
    else:
        publish(folder, candidate.staged)
        folder.store.sweep()


def _follow_ups(owed: Iterable[Request]) -> list[Request]:
    return [request.sequel("follow-up", request.asked_by).but(state="running") for request in owed]


def _share(first: Request, other: Request) -> bool:
    """Whether one piece of work answers both."""
    alike = all(
        getattr(first, name) == getattr(other, name) for name in ("method", "by_default", "model_after", *OPTIONS)
    )
    erasures = all(r.action == "forget" and r.guarantee in ERASING for r in (first, other))
    return alike and erasures and bool(first.target.whole_clients and other.target.whole_clients)


def _apply(strategy: RunStrategy, grid: Grid, batch: Sequence[Request]) -> list[Request]:
    folder, started = strategy.folder, time.perf_counter()
    with folder.database.transaction():
        before = batch[0].model_before or folder.database.fact("served")["sha256"]
        batch = [folder.requests.save(request.but(state="running", model_before=before)) for request in batch]
    joint = batch[0]
    if len(batch) > 1:
        joint = joint.but(target=Target(clients=[c for request in batch for c in request.target.whole_clients]))
    try:
        if joint.action == "forget":
            joint = choose(folder, joint)  # again, as the window may have moved since it was accepted
        candidate = _candidate(strategy, grid, joint)
        return _publish(folder, [request.but(method=joint.method) for request in batch], candidate, started)
    except (OSError, sqlite3.Error, MemoryError):
        raise  # the machine's fault, not the request's: it stays queued for the next start
    except Exception as error:  # anything else would recur at every start, and block all later requests
        if not isinstance(error, FedUnlearnError):
            logger.exception("Request %s met an unexpected error.", joint.id)
        void = joint.guarantee == "suppressed" or (isinstance(error, Refused) and joint.target.samples)
        details = {"void": True} if void else {}
        return [request.but(error=str(error) or repr(error), details=details) for request in batch]


def _candidate(strategy: RunStrategy, grid: Grid, request: Request) -> Candidate:
    folder = strategy.folder
    if request.refers_to and request.hold:
        earlier = folder.requests.get(request.refers_to)
        if earlier.state == "failed":
            raise FedUnlearnError(f"request {earlier.id} failed, so nothing is on hold.")
        return Candidate(earlier.guarantee if request.action == "commit" else None)
    method = unlearner(folder, request.method)
    if request.action == "forget" and request.target.samples and folder.manifest.deployed and not method.checks_rows:
        require_rows(folder, grid, request.target)  # a simulation has looked already, before it accepted
    if request.action == "forget" and (withdrawn := method.withdraw(strategy, request)):
        withdraw(folder, withdrawn)
    return method.unlearn(strategy, grid, request)


def _publish(folder: RunFolder, batch: Sequence[Request], candidate: Candidate, started: float) -> list[Request]:
    first, details = batch[0], dict(candidate.details)
    erased = list(candidate.retired)
    if first.action == "forget" and candidate.guarantee in ERASING:
        erased += [source for request in batch for source in request.target.sources]
        erased += [rows_source(client) for client in first.target.clients or ()]
    with folder.database.transaction():
        before = first.model_before or folder.database.fact("served")["sha256"]
        if first.hold and first.action == "forget":
            folder.store.hold()
            details |= {"erased_from_disk": False, "hold": HELD}
        elif first.hold and first.action in ("restore", "commit"):
            folder.store.end_hold(restore=first.action == "restore")
        outcome = {
            "guarantee": candidate.guarantee,
            "client_rounds": candidate.client_rounds,
            "details": details,
            "round": folder.database.fact("served")["rounds"],
            "model_before": before,
            "model_after": publish(folder, candidate.staged, erased),
            "seconds": time.perf_counter() - started,
        }
        return [folder.requests.save(request.but(**outcome)) for request in batch]


def _close(folder: RunFolder, batch: Sequence[Request], started: float) -> None:
    folder.store.sweep()
    for request in batch:
        if request.erases_disk:
            (folder.path / REPORT).unlink(missing_ok=True)  # it has figures for each client
            for client in request.target.whole_clients:
                folder.drop_site(client)
    key = receipts.signing_key(folder.path)
    with folder.database.transaction():
        for request in batch:
            seconds = round(max(time.perf_counter() - started, request.seconds or 0), 3)
            closed = request.but(state="failed" if request.error else "done", seconds=seconds, finished_at=now())
            receipt = receipts.sign(closed, folder.database.fact("head") or receipts.FIRST, key)
            folder.requests.save(receipt)
            folder.database.set_fact("head", receipts.digest(json.loads(receipt.model_dump_json())))
            fields = {"event": receipt.state, "request": receipt.id, "method": receipt.method, "seconds": seconds}
            logger.debug("Request %s is %s.", receipt.id, receipt.state, extra={"fields": fields})
