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
from fedunlearn.ledger import outputs, receipts, seal
from fedunlearn.ledger.conditions import UNRECORDED, Conditions
from fedunlearn.ledger.folder import RunFolder
from fedunlearn.ledger.request import ERASING, Request, Target, now
from fedunlearn.ledger.store import rows_source
from strategies import qualifications, repeats
from strategies.base import RunStrategy
from strategies.calls import ClientsOffline, NoClientAnswered, require_rows
from strategies.erasing import erase
from strategies.publishing import publish, withdraw
from strategies.unlearners.base import Candidate
from strategies.unlearners.choice import OPTIONS, available, choose, unlearner

logger = logging.getLogger("fedunlearn")

HELD = "Nothing has been erased from disk: the old state is on hold until this request is committed or restored."


def serve_waiting(strategy: RunStrategy, grid: Grid, again: bool = False) -> None:
    """One that waits for clients holds up no other. It is tried once more if `again`."""
    folder, erased = strategy.folder, False
    retried = {request.id for request in folder.requests.waiting()} if again else set()
    while waiting := [r for r in folder.requests.waiting() if not r.waits_for or r.id in retried]:
        batch = [waiting[0], *itertools.takewhile(lambda other: _share(waiting[0], other), waiting[1:])]
        started, retried = time.perf_counter(), retried.difference(request.id for request in batch)
        if batch[0].model_after is None:
            batch = _apply(strategy, grid, batch)
        if batch[0].state == "queued":
            continue
        _close(folder, batch, started)
        erased |= (batch[0].guarantee in ERASING or bool(batch[0].hold)) and not batch[0].error
    if erased:
        _mend(strategy, grid)


def follow_up(strategy: RunStrategy, grid: Grid) -> None:
    """Probe and check the erasures that were made with nobody online, if enough clients now answer."""
    folder, started = strategy.folder, time.perf_counter()
    if not (owed := folder.standing().unchecked):
        return
    batch = _follow_ups(owed)
    earliest = batch[0].but(details=min((r.details for r in owed), key=lambda details: details["from_round"]))
    try:
        batch = _publish(strategy, batch, unlearner(folder, earliest.method).unlearn(strategy, grid, earliest), started)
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
        _close(folder, _publish(strategy, batch, candidate, started), started)
    else:
        publish(folder, candidate.staged)
        folder.store.sweep()


def _follow_ups(owed: Iterable[Request]) -> list[Request]:
    return [request.sequel("follow-up", request.asked_by).but(state="running") for request in owed]


def _share(first: Request, other: Request) -> bool:
    """Whether one piece of work answers both."""
    alike = all(
        getattr(first, name) == getattr(other, name)
        for name in ("method", "by_default", "model_after", "details", *OPTIONS)
    )
    erasures = all(r.action == "forget" and r.guarantee in ERASING for r in (first, other))
    return alike and erasures and bool(first.target.whole_clients and other.target.whole_clients)


def _apply(strategy: RunStrategy, grid: Grid, batch: Sequence[Request]) -> list[Request]:
    folder, started = strategy.folder, time.perf_counter()
    with folder.database.transaction():
        before = batch[0].model_before or folder.database.fact("served")["sha256"]
        joint = batch[0].but(state="running", model_before=before)
        batch = [folder.requests.save(r.but(state="running", model_before=before, waits_for=None)) for r in batch]
    if len(batch) > 1:
        joint = joint.but(target=Target(clients=[c for request in batch for c in request.target.whole_clients]))
    try:
        if joint.action == "forget" and (covering := repeats.covering(folder.standing(), joint)) and not joint.hold:
            joint, candidate = joint.but(method=covering[0].method), _covered(covering)
        else:
            if joint.action == "forget":
                joint = choose(folder, joint)  # again, as the window may have moved since it was accepted
            candidate = _candidate(strategy, grid, joint)
        return _publish(strategy, [request.but(method=joint.method) for request in batch], candidate, started)
    except ClientsOffline as error:
        folder.store.sweep()
        with folder.database.transaction():
            return [folder.requests.save(r.but(state="queued", model_before=None, waits_for=str(error))) for r in batch]
    except (OSError, sqlite3.Error, MemoryError):
        raise  # the machine's fault, not the request's: it stays queued for the next start
    except Exception as error:  # anything else would recur at every start, and block all later requests
        reason = str(error)
        if not isinstance(error, FedUnlearnError):  # its words may quote rows, so they are logged and not signed
            logger.exception("Request %s met an unexpected error.", joint.id)
            reason = f"it met an unexpected {type(error).__name__}, as was logged at the time."
        void = joint.guarantee == "suppressed" or (isinstance(error, Refused) and joint.target.samples)
        details = {"void": True} if void else {}
        return [request.but(error=reason, details=details) for request in batch]


def _covered(covering: Sequence[Request]) -> Candidate:
    ids = [earlier.id for earlier in covering]
    note = f"There was nothing to do: request {', '.join(ids)} had erased all of this, as its receipt says."
    return Candidate(covering[0].guarantee, details={"covered_by": ids, "note": note})


def _candidate(strategy: RunStrategy, grid: Grid, request: Request) -> Candidate:
    folder = strategy.folder
    if request.refers_to and request.hold:
        return _end_hold(folder, request, folder.requests.get(request.refers_to))
    method = unlearner(folder, request.method)
    if request.action != "forget":
        return method.unlearn(strategy, grid, request)
    if request.target.samples and not method.checks_rows and not folder.brief.data.source_sha256:
        require_rows(folder, grid, request.target)  # its file may have changed since the request was accepted
    if withdrawn := method.withdraw(strategy, request):
        withdraw(folder, withdrawn)
    return (
        erase(method, strategy, grid, request) if method.promise in ERASING else method.unlearn(strategy, grid, request)
    )


def _end_hold(folder: RunFolder, request: Request, held: Request) -> Candidate:
    if held.waits_for:
        raise ClientsOffline(held.waits_for)
    if held.state == "failed":
        raise FedUnlearnError(f"request {held.id} failed, so nothing is on hold.")
    if request.action == "commit":
        return Candidate(held.guarantee)
    lasting = [method.outlasts_hold(folder) for method in available(folder).values()]
    return Candidate(None, [s for own in lasting for s in own.staged], [n for own in lasting for n in own.retired])


def _publish(strategy: RunStrategy, batch: Sequence[Request], candidate: Candidate, started: float) -> list[Request]:
    folder, first, details = strategy.folder, batch[0], dict(candidate.details)
    erased, limits = list(candidate.retired), list(candidate.qualifications)
    if first.action == "forget" and candidate.guarantee in ERASING and "covered_by" not in details:
        erased += [source for request in batch for source in request.target.sources]
        erased += [rows_source(client) for client in first.target.clients or ()]
    with folder.changing():
        before, earlier = folder.database.fact("served"), strategy.conditions().machines - {UNRECORDED}
        if first.hold and first.action == "forget":
            folder.store.hold()
            details |= {"erased_from_disk": False, "hold": HELD}
        elif first.hold and first.action in ("restore", "commit"):
            folder.store.end_hold(restore=first.action == "restore")
        outcome = {
            "guarantee": candidate.guarantee,
            "client_rounds": candidate.client_rounds,
            "client_work": round(candidate.client_work, 4),
            "details": details,
            "round": before["rounds"],
            "model_before": first.model_before or before["sha256"],
            "model_after": publish(folder, candidate.staged, erased),
            "settings_sha256": seal.settings_sha256(folder.store),
        }
        conditions = strategy.conditions()
        if candidate.guarantee and candidate.guarantee in ERASING:
            limits += qualifications.of_erasure(folder, batch, candidate.guarantee, conditions | Conditions(earlier))
        outcome |= {"computed_on": tuple(sorted(conditions.machines)), "seconds": time.perf_counter() - started}
        saved = [folder.requests.save(_qualified(request.but(**outcome), limits)) for request in batch]
    strategy.reread()
    return saved


def _qualified(request: Request, more: Sequence[str]) -> Request:
    return request.but(qualifications=(*(request.qualifications or ()), *more))


def _close(folder: RunFolder, batch: Sequence[Request], started: float) -> None:
    folder.store.sweep()
    left = 0
    if any(request.erases_disk for request in batch):
        outputs.delete(folder)
        left = len(list(outputs.other_files(folder)))
        for client in (client for request in batch for client in request.target.whole_clients):
            folder.drop_site(client)
    with folder.changing():
        for request in batch:
            seconds = round(max(time.perf_counter() - started, request.seconds or 0), 3)
            closed = _qualified(request, qualifications.of_other_files(left)).but(
                state="failed" if request.error else "done", seconds=seconds, finished_at=now()
            )
            receipt = receipts.sign(closed, folder.database.fact("head") or receipts.FIRST, folder.signing_key)
            folder.requests.save(receipt)
            folder.database.set_fact("head", receipts.digest(json.loads(receipt.model_dump_json())))
            fields = {"event": receipt.state, "request": receipt.id, "method": receipt.method, "seconds": seconds}
            logger.debug("Request %s is %s.", receipt.id, receipt.state, extra={"fields": fields})
