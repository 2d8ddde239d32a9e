"""From waiting requests to signed receipts: unlearn, publish, scrub, sign.

A crash before the publishing transaction leaves the request to be done from the start. A crash after it leaves only
the scrubbing and the signature, and both can be repeated.
"""

import itertools
import json
import sqlite3
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from fedunlearn.errors import FedUnlearnError
from fedunlearn.storage import outputs, receipts, seal
from fedunlearn.storage.conditions import UNRECORDED, Conditions
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.request import ERASING, Request, Target, now
from fedunlearn.storage.store import rows_source
from fedunlearn.strategies import locating, qualifications, repeats
from fedunlearn.strategies.backend import Backend
from fedunlearn.strategies.base import RunStrategy
from fedunlearn.strategies.calls import ClientsOffline, NoClientAnswered, UnknownRows
from fedunlearn.strategies.erasing import erase
from fedunlearn.strategies.publishing import publish, withdraw
from fedunlearn.strategies.unlearners.base import Candidate, Report
from fedunlearn.strategies.unlearners.choice import available, choose, unlearner
from fedunlearn.system.console import event, logger

MACHINE_FAULTS = (OSError, sqlite3.Error, MemoryError)
"""These are not the request's fault, so it stays queued for the next start."""
HELD = "Nothing has been erased from disk: the old state is on hold until this request is committed or restored."


def serve_waiting(strategy: RunStrategy, backend: Backend, again: bool = False) -> None:
    """Answer the waiting requests. One that waits for clients delays no other, and is tried again if `again`."""
    folder, erased = strategy.folder, False
    retried = {request.id for request in folder.requests.waiting()} if again else set()
    while waiting := [r for r in folder.requests.waiting() if not r.waits_for or r.id in retried]:
        batch = [waiting[0], *itertools.takewhile(lambda other: _can_batch(waiting[0], other), waiting[1:])]
        started, retried = time.perf_counter(), retried.difference(request.id for request in batch)
        if batch[0].model_after is None:
            batch = _apply(strategy, backend, batch)
        if batch[0].state == "queued":
            continue
        _close(folder, batch, started)
        erased |= (batch[0].guarantee in ERASING or bool(batch[0].hold)) and not batch[0].error
    if erased:
        _mend(strategy, backend)


def follow_up(strategy: RunStrategy, backend: Backend) -> None:
    """Check the erasures that were made with nobody online, if enough clients now answer."""
    folder, started = strategy.folder, time.perf_counter()
    if not (owed := folder.exclusions().unchecked):
        return
    batch = _follow_ups(owed)
    strategy.begin_request()
    try:
        candidate = unlearner(folder, batch[0].method).unlearn(strategy, backend, batch[0])
        batch = _publish(strategy, batch, candidate, started)
    except NoClientAnswered:
        folder.store.delete_unnamed()
        return
    except FedUnlearnError as error:
        batch = [request.but(error=str(error)) for request in batch]
    _close(folder, batch, started)
    _mend(strategy, backend)


def after_training(strategy: RunStrategy, backend: Backend) -> None:
    for method in available(strategy.folder).values():
        _without_request(strategy, backend, method.after_training)


def _mend(strategy: RunStrategy, backend: Backend) -> None:
    """Make again what an erasure outdated, as it must not lift a suppression. This waits for the end of training."""
    done, planned = strategy.progress()
    for method in available(strategy.folder).values() if done >= planned else ():
        try:
            _without_request(strategy, backend, method.mend)
        except FedUnlearnError as error:
            logger.warning("What the erasure outdated of %s could not be made again: %s", method.name, error)


def _without_request(strategy: RunStrategy, backend: Backend, work: Callable[[Any, Backend], Candidate | None]) -> None:
    folder, started = strategy.folder, time.perf_counter()
    if (candidate := work(strategy, backend)) is None:
        return
    if batch := _follow_ups(map(folder.requests.get, candidate.follows_up)):
        _close(folder, _publish(strategy, batch, candidate, started), started)
    else:
        publish(folder, candidate.staged)
        folder.store.delete_unnamed()


def _follow_ups(owed: Iterable[Request]) -> list[Request]:
    return [request.related("follow-up", request.asked_by).but(state="running") for request in owed]


def _can_batch(first: Request, other: Request) -> bool:
    """Say whether one piece of work answers both requests."""
    same = ("method", "by_default", "model_after", "options", "hold")
    alike = all(getattr(first, name) == getattr(other, name) for name in same)
    erasures = all(r.action == "forget" and r.guarantee in ERASING and r.outcome != "covered" for r in (first, other))
    kind = (first.target.whole_clients and other.target.whole_clients) or (
        first.target.subjects and other.target.subjects
    )
    return alike and erasures and bool(kind)


def _apply(strategy: RunStrategy, backend: Backend, batch: Sequence[Request]) -> list[Request]:
    folder, started = strategy.folder, time.perf_counter()
    strategy.begin_request()
    with folder.database.transaction():
        before = batch[0].model_before or folder.database.fact("served")["sha256"]
        joint = batch[0].but(state="running", model_before=before)
        batch = [folder.requests.save(r.but(state="running", model_before=before, waits_for=None)) for r in batch]
    if len(batch) > 1:
        part = "subjects" if joint.target.subjects else "clients"
        joint = joint.but(target=Target(**{part: [name for r in batch for name in getattr(r.target, part)]}))
    try:
        if joint.outcome == "void":  # it was interrupted while it put things back
            raise UnknownRows(joint.error)
        if joint.action == "forget" and (covering := repeats.covering(folder.exclusions(), joint)) and not joint.hold:
            joint, candidate = joint.but(method=covering[0].method), _covered(covering)
        else:
            if joint.action == "forget":
                if joint.target.client_rows:
                    batch = [_located(strategy, backend, request) for request in batch]
                    joint = joint.but(found=locating.require(folder, backend, joint.target)) if batch[1:] else batch[0]
                joint = choose(folder, joint)  # again, as the window may have moved since it was accepted
            candidate = _candidate(strategy, backend, joint)
        return _publish(strategy, [request.but(method=joint.method) for request in batch], candidate, started)
    except ClientsOffline as error:
        folder.store.delete_unnamed()
        with folder.database.transaction():
            return [folder.requests.save(r.but(state="queued", model_before=None, waits_for=str(error))) for r in batch]
    except MACHINE_FAULTS:
        raise
    except Exception as error:  # anything else would recur at every start, and block all later requests
        reason = str(error)
        if not isinstance(error, FedUnlearnError):  # its words may quote rows, so they are logged and not signed
            logger.exception("Request %s met an unexpected error.", joint.id)
            reason = f"it met an unexpected {type(error).__name__}, as was logged at the time."
        void = joint.guarantee == "suppressed" or isinstance(error, UnknownRows)
        batch = [request.but(error=reason, outcome="void" if void else None, details={}) for request in batch]
        if void:
            _put_back(strategy, backend, joint.but(error=reason, outcome="void"))
        return batch


def _located(strategy: RunStrategy, backend: Backend, request: Request) -> Request:
    """Find a request's rows now, as files and rounds may have changed since it was accepted."""
    folder = strategy.folder
    if request.target.samples and unlearner(folder, request.method).checks_rows:
        return folder.requests.save(request.but(found=None))
    return folder.requests.save(request.but(found=locating.require(folder, backend, request.target)))


def _put_back(strategy: RunStrategy, backend: Backend, void: Request) -> None:
    """Undo what was withdrawn for a void request, which must change nothing. Saving it lifts its target's bar."""
    folder = strategy.folder
    folder.requests.save(void)
    try:
        if (candidate := unlearner(folder, void.method).put_back(strategy, backend, void)).staged or candidate.retired:
            publish(folder, candidate.staged, candidate.retired)
    except MACHINE_FAULTS:
        raise
    except Exception as error:
        logger.warning("What request %s withdrew could not be put back: %s", void.id, error)


class Covered(Report, frozen=True):
    covered_by: list[str]


def _covered(covering: Sequence[Request]) -> Candidate:
    ids = [earlier.id for earlier in covering]
    note = f"There was nothing to do: request {', '.join(ids)} had erased all of this, as its receipt says."
    return Candidate(covering[0].guarantee, report=Covered(covered_by=ids, note=note), outcome="covered")


def _candidate(strategy: RunStrategy, backend: Backend, request: Request) -> Candidate:
    folder = strategy.folder
    if request.refers_to and request.hold:
        return _end_hold(folder, request, folder.requests.get(request.refers_to))
    method = unlearner(folder, request.method)
    if request.action != "forget":
        return method.unlearn(strategy, backend, request)
    if withdrawn := method.withdraw(strategy, request):
        withdraw(folder, withdrawn)
    if method.promise in ERASING:
        return erase(method, strategy, backend, request)
    return method.unlearn(strategy, backend, request)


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
    folder, first, found = strategy.folder, batch[0], strategy.findings()
    if candidate.guarantee == "exact" and not found.exact:
        candidate = replace(candidate, guarantee="approximate")
    details = candidate.report.details() | dict(found.details)
    erased, limits = list(candidate.retired), [*candidate.qualifications, *found.qualifications]
    if first.action == "forget" and candidate.guarantee in ERASING and candidate.outcome != "covered":
        erased += [source for request in batch for source in request.target.sources]
        erased += [rows_source(client) for request in batch for client in request.holders]
    batch = [_traced(folder, request.but(outcome=candidate.outcome)) for request in batch]
    with folder.changing():
        before, earlier = folder.database.fact("served"), strategy.conditions().machines - {UNRECORDED}
        if first.hold and first.action == "forget":
            folder.store.hold()
            details |= {"erased_from_disk": False, "hold": HELD}
        elif first.hold and first.action in ("restore", "commit"):
            folder.store.end_hold(restore=first.action == "restore")
        result = {
            "guarantee": candidate.guarantee,
            "client_rounds": candidate.client_rounds,
            "client_work": round(candidate.client_work + found.client_work, 4),
            "details": details,
            "round": before["rounds"],
            "model_before": first.model_before or before["sha256"],
            "model_after": publish(folder, [*candidate.staged, *found.staged], erased),
            "settings_sha256": seal.settings_sha256(folder.store),
        }
        conditions = strategy.conditions()
        if candidate.guarantee and candidate.guarantee in ERASING:
            limits += qualifications.of_erasure(folder, batch, candidate.guarantee, conditions | Conditions(earlier))
        result |= {"computed_on": tuple(sorted(conditions.machines)), "seconds": time.perf_counter() - started}
        result |= {"version": folder.versions.latest()}
        saved = [folder.requests.save(_qualified(request.but(**result), limits)) for request in batch]
    strategy.reread()
    return saved


def _traced(folder: RunFolder, request: Request) -> Request:
    """Add what is known of where a request's target was used, before the erasure takes that out of the log."""
    if request.action != "forget" or request.outcome == "covered":
        return request
    request = request.but(first_round=locating.first_round(folder, request.target, request.found))
    if not request.found:
        return request
    request = _qualified(request, list(qualifications.of_search(folder, request)))
    return request if request.first_round else request.but(outcome="never-trained-on")


def _qualified(request: Request, more: Sequence[str]) -> Request:
    return request.but(qualifications=(*(request.qualifications or ()), *more))


def _close(folder: RunFolder, batch: Sequence[Request], started: float) -> None:
    folder.store.delete_unnamed()
    left = 0
    if any(request.erases_disk for request in batch):
        outputs.delete(folder)
        left = len(list(outputs.other_files(folder)))
        for client in (client for request in batch for client in request.target.whole_clients):
            folder.drop_site(client)
    with folder.changing():
        for request in batch:
            seconds = round(max(time.perf_counter() - started, request.seconds or 0), 3)
            closed = _qualified(request, [qualifications.OTHER_FILES.format(left)] if left else []).but(
                state="failed" if request.error else "done", seconds=seconds, finished_at=now()
            )
            receipt = receipts.sign(closed, receipts.head(folder.database), folder.signing_key)
            folder.requests.save(receipt)
            folder.database.set_fact("head", receipts.digest(json.loads(receipt.model_dump_json())))
            extra = event(receipt.state, request=receipt.id, method=receipt.method, seconds=seconds)
            logger.debug("Request %s is %s.", receipt.id, receipt.state, extra=extra)
