"""`purge`: roll each affected student back to before the target, and train it on from there."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from flwr.serverapp import Grid

from fedunlearn.data.register import not_among, unknown_rows
from fedunlearn.errors import FedUnlearnError, Refused
from fedunlearn.ledger.folder import RunFolder
from fedunlearn.ledger.request import Request, Target
from fedunlearn.ledger.standing import Standing
from fedunlearn.messages import UNKNOWN_ROWS
from fedunlearn.purge import transfer
from fedunlearn.purge.served import STUDENT
from strategies.calls import first_reason
from strategies.purge.distilling import distil
from strategies.purge.draft import COUNTS, Draft
from strategies.purge.stored import LABELS, SHARD, Stored
from strategies.purge.strategy import Distillation
from strategies.purge.teaching import Teaching, go_on_without
from strategies.purge.work import first_touched, report, survives
from strategies.unlearners.base import Candidate, Unlearner

logger = logging.getLogger("fedunlearn")


class Purge(Unlearner[Distillation]):
    """A student is brought in line with every request that has been accepted, so several cost it one retraining."""

    name = "purge"
    strategy = Distillation
    promise = "exact"
    checks_rows = True

    def is_default_for(self, target: Target) -> bool:
        return target.label is None

    def refusal(self, folder: RunFolder, request: Request) -> str | None:
        target, stored = request.target, _granted(folder, request)
        if not self.is_default_for(target):
            return "every teacher may have seen it. Use --method retrain."
        if not stored.get(SHARD, 0):
            return "this run has not started. Train it first."
        if target.transfer_rows:
            known = np.concatenate([stored.shard(student).keys for student in stored.reached_by(target)])
            if problem := unknown_rows(target.transfer_rows, not_among(target.transfer_rows, known)):
                return f"the transfer set is not as the request has it: {problem}"
        if not any(survives(stored, student) for student in stored.plan.students):
            return "no student would be left with both a teacher and transfer rows. Delete the run folder instead."
        return None

    def asks(self, folder: RunFolder, request: Request) -> Mapping[str, range]:
        return dict.fromkeys(self._needed(_granted(folder, request), request), range(1, 2))

    def plan(self, folder: RunFolder, request: Request) -> dict[str, Any]:
        stored = _granted(folder, request)
        students = self._students(stored, request)
        slices = {
            student: range(0 if self.afresh else first_touched(stored, student), stored.plan.slices(student))
            for student in students
            if survives(stored, student) and not stored.awaits_teachers(student)
        }
        return report(stored, students, self._teachers(stored, request), slices)

    def withdraw(self, strategy: Distillation, request: Request) -> Sequence[str]:
        stored = Stored(strategy.folder)
        return [served.name for s in stored.plan.students if (served := stored.get(STUDENT, s)) and stored.tainted(s)]

    def unlearn(self, strategy: Distillation, grid: Grid, request: Request) -> Candidate:
        if request.details.get("void"):  # it was interrupted while it put the student back
            _call_off(strategy.folder, grid, request, str(request.error))
        draft, target = Draft(strategy.folder), request.target
        students, teachers = self._students(draft, request), self._teachers(draft, request)
        named_rows = dict.fromkeys(target.clients or (), target.samples) if target.samples else {}
        needed = self._needed(draft, request)
        failed = _relabel(draft, grid, students, teachers, named_rows, self.afresh)
        for client in named_rows.keys() & failed.keys():
            if UNKNOWN_ROWS in failed[client]:
                _call_off(strategy.folder, grid, request, f'client "{client}": {failed[client]}')
        if missing := {client: reason for client, reason in failed.items() if client in needed}:
            raise FedUnlearnError(
                f"a teacher that must retrain did not: {first_reason(missing)}. "
                "A student that forgotten rows reached stays out of the served model until it has."
            )
        go_on_without(draft, failed)
        for student in students if self.afresh else ():
            draft.roll_back(student, 0)
        return _candidate(draft, students, teachers, failed, _distil_all(draft, grid, students))

    def starts_over(self, folder: RunFolder, request: Request) -> bool:
        return True

    def start_over(self, strategy: Distillation, grid: Grid, request: Request) -> Candidate | None:
        """The stored transfer rows and soft labels are of the old schema, so it needs the file and every teacher."""
        draft, target = Draft(strategy.folder), request.target
        students, teachers = draft.plan.students, [client for client in draft.plan.roster if client in draft.eligible]
        draft.scrub(students)
        try:
            shards = list(transfer.shards(draft.plan, *transfer.read(strategy.folder.brief)))
        except Refused as error:
            logger.warning("The transfer rows cannot be read again: %s", error)
            return None
        if request.details.get("void") or not all(
            np.array_equal(shards[s].keys, draft.shard(s).keys) for s in students
        ):
            return None
        for student in students:
            draft.roll_back(student, 0)
            draft.put_shard(student, shards[student])
        named_rows = dict.fromkeys(target.clients or (), target.samples) if target.samples else {}
        failed = _relabel(draft, grid, students, teachers, named_rows, afresh=True)
        if any(client in named_rows or draft.get(LABELS, client) for client in failed):
            return None
        go_on_without(draft, failed)
        return _candidate(draft, students, teachers, failed, _distil_all(draft, grid, students))

    def _students(self, stored: Stored, request: Request) -> Sequence[int]:
        return stored.reached_by(request.target)

    def _needed(self, stored: Stored, request: Request) -> frozenset[str]:
        """The teachers without whose answer the request fails."""
        return stored.eligible.intersection(request.target.clients or ())

    def _teachers(self, stored: Stored, request: Request) -> list[str]:
        """Those, and any of the same students' that another request is waiting for."""
        needed, eligible = self._needed(stored, request), stored.eligible
        teachers = stored.teachers_of(self._students(stored, request))
        return [client for client in teachers if client in needed or (client in eligible and stored.barred(client))]


def _granted(folder: RunFolder, request: Request) -> Stored:
    """The store, under the standing that there is once the request has been accepted."""
    return Stored(folder, Standing(folder.manifest, [*folder.requests.all(), request]))


def _relabel(
    draft: Draft,
    grid: Grid,
    students: Sequence[int],
    teachers: Sequence[str],
    named_rows: Mapping[str, tuple[str, ...]],
    afresh: bool,
) -> dict[str, str]:
    """Bring these students' shards and labels up to date, and return the teachers that failed, with reasons."""
    draft.scrub(students)
    if not teachers:
        return {}
    teaching = Teaching(draft, teachers, named_rows, afresh)
    failed = teaching.take(grid.send_and_receive(teaching.messages, timeout=draft.folder.settings.timeout))
    draft.scrub(students)  # more requests may have come meanwhile
    return failed


def _distil_all(draft: Draft, grid: Grid, students: Sequence[int]) -> dict[int, range]:
    """Train these students to their end, and return the slices that each needed."""
    slices = {s: draft.left(s) for s in students if not draft.awaits_teachers(s) and draft.present(s)}
    while distil(draft, grid, students):
        pass
    return slices


def _candidate(
    draft: Draft, students: Sequence[int], teachers: Sequence[str], failed: Mapping[str, str], slices: dict[int, range]
) -> Candidate:
    relabelled = [client for client in teachers if client not in failed]
    details = report(draft, students, relabelled, slices) | ({"absent": sorted(failed)} if failed else {})
    work = _taught_rows(draft, relabelled) / max(1, _taught_rows(draft, draft.eligible)) if relabelled else 0.0
    return Candidate(
        "exact", draft.staged, draft.retired, client_rounds=int(bool(relabelled)), client_work=work, details=details
    )


def _taught_rows(draft: Draft, clients: Iterable[str]) -> int:
    """All the rows of these teachers, though one that had a checkpoint trained on fewer."""
    stored = (labels for client in clients if (labels := draft.get(LABELS, client)) and labels.file)
    return sum(int(draft.folder.store.read(labels)[COUNTS].sum()) for labels in stored)


def _call_off(folder: RunFolder, grid: Grid, request: Request, reason: str) -> NoReturn:
    """A void request must change nothing, and its student has already been withdrawn. So put that back."""
    folder.requests.save(request.but(details={"void": True}, error=reason))
    draft = Draft(folder)
    students = draft.reached_by(request.target)
    teachers = [c for c in draft.teachers_of(students) if c in draft.eligible and draft.barred(c)]
    go_on_without(draft, _relabel(draft, grid, students, teachers, {}, afresh=False))
    _distil_all(draft, grid, students)
    draft.publish()
    raise Refused(reason)
