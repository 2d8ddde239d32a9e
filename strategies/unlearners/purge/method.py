"""`purge`: roll each affected student back to before the target, and train it on from there."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fedunlearn.core.failures import Cause, Failure, first_reason
from fedunlearn.data.row_index import not_among, unknown_rows
from fedunlearn.errors import FedUnlearnError, Refused
from fedunlearn.methods.purge import transfer
from fedunlearn.serving.purge import STUDENT
from fedunlearn.storage.exclusions import Exclusions
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.request import Request, Target
from fedunlearn.strategies.backend import Backend
from fedunlearn.strategies.purge.distilling import distil
from fedunlearn.strategies.purge.draft import COUNTS, Draft
from fedunlearn.strategies.purge.stored import LABELS, SHARD, Stored
from fedunlearn.strategies.purge.strategy import Distillation
from fedunlearn.strategies.purge.teaching import ask_teachers, go_on_without
from fedunlearn.strategies.purge.transfer_rows import read_transfer_rows
from fedunlearn.strategies.unlearners.base import Candidate, Unlearner
from fedunlearn.strategies.unlearners.purge.work import first_touched, report, survives
from fedunlearn.system.console import logger


class PurgeUnlearner(Unlearner[Distillation]):
    """Brings each affected student in line with every accepted request, so several cost it one retraining."""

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
        return report(stored, students, self._teachers(stored, request), slices).details()

    def withdraw(self, strategy: Distillation, request: Request) -> Sequence[str]:
        stored = Stored(strategy.folder)
        return [served.name for s in stored.plan.students if (served := stored.get(STUDENT, s)) and stored.tainted(s)]

    def unlearn(self, strategy: Distillation, backend: Backend, request: Request) -> Candidate:
        draft, target = Draft(strategy.folder), request.target
        students, teachers = self._students(draft, request), self._teachers(draft, request)
        named_rows = dict.fromkeys(target.clients or (), target.samples) if target.samples else {}
        needed = self._needed(draft, request)
        failed = _relabel(draft, backend, students, teachers, named_rows, self.afresh)
        for client in named_rows.keys() & failed.keys():
            if failed[client].cause is Cause.UNKNOWN_ROWS:
                raise Refused(f'client "{client}": {failed[client]}')
        if missing := {client: reason for client, reason in failed.items() if client in needed}:
            raise FedUnlearnError(
                f"a teacher that must retrain did not: {first_reason(missing)}. "
                "A student that forgotten rows reached stays out of the served model until it has."
            )
        go_on_without(draft, failed)
        for student in students if self.afresh else ():
            draft.roll_back(student, 0)
        return _candidate(draft, students, teachers, failed, _distil_all(draft, backend, students))

    def put_back(self, strategy: Distillation, backend: Backend, request: Request) -> Candidate:
        draft = Draft(strategy.folder)
        students = draft.reached_by(request.target)
        teachers = [c for c in draft.teachers_of(students) if c in draft.eligible and draft.barred(c)]
        go_on_without(draft, _relabel(draft, backend, students, teachers, {}, afresh=False))
        _distil_all(draft, backend, students)
        return Candidate(None, draft.staged, draft.retired)

    def starts_over(self, folder: RunFolder, request: Request) -> bool:
        return True

    def start_over(self, strategy: Distillation, backend: Backend, request: Request) -> Candidate | None:
        """Train from nothing.

        The stored transfer rows and labels are outdated, so it needs the file and every teacher.
        """
        draft, target = Draft(strategy.folder), request.target
        students, teachers = draft.plan.students, [client for client in draft.plan.roster if client in draft.eligible]
        draft.scrub(students)
        try:
            shards = list(transfer.shards(draft.plan, *read_transfer_rows(strategy.folder.config)))
        except Refused as error:
            logger.warning("The transfer rows cannot be read again: %s", error)
            return None
        if not all(np.array_equal(shards[s].keys, draft.shard(s).keys) for s in students):
            return None
        for student in students:
            draft.roll_back(student, 0)
            draft.put_shard(student, shards[student])
        named_rows = dict.fromkeys(target.clients or (), target.samples) if target.samples else {}
        failed = _relabel(draft, backend, students, teachers, named_rows, afresh=True)
        if any(client in named_rows or draft.get(LABELS, client) for client in failed):
            return None
        go_on_without(draft, failed)
        return _candidate(draft, students, teachers, failed, _distil_all(draft, backend, students))

    def _students(self, stored: Stored, request: Request) -> Sequence[int]:
        return stored.reached_by(request.target)

    def _needed(self, stored: Stored, request: Request) -> frozenset[str]:
        """Find the teachers without whose answer the request fails."""
        return stored.eligible.intersection(request.target.clients or ())

    def _teachers(self, stored: Stored, request: Request) -> list[str]:
        """List the needed teachers, and any of the same students' that another request is waiting for."""
        needed, eligible = self._needed(stored, request), stored.eligible
        teachers = stored.teachers_of(self._students(stored, request))
        return [client for client in teachers if client in needed or (client in eligible and stored.barred(client))]


def _granted(folder: RunFolder, request: Request) -> Stored:
    """Read the store under the exclusions that apply once the request has been accepted."""
    return Stored(folder, Exclusions(folder.manifest, [*folder.requests.all(), request]))


def _relabel(
    draft: Draft,
    backend: Backend,
    students: Sequence[int],
    teachers: Sequence[str],
    named_rows: Mapping[str, tuple[str, ...]],
    afresh: bool,
) -> dict[str, Failure]:
    """Bring these students' shards and labels up to date, and return the teachers that failed, with reasons."""
    draft.scrub(students)
    if not teachers:
        return {}
    if len(teachers) > 1:
        backend.parallelism()
    failed = ask_teachers(draft, teachers, named_rows, afresh).on(backend)
    draft.scrub(students)  # more requests may have come meanwhile
    return failed


def _distil_all(draft: Draft, backend: Backend, students: Sequence[int]) -> dict[int, range]:
    """Train these students to their end, and return the slices that each needed."""
    slices = {s: draft.left(s) for s in students if not draft.awaits_teachers(s) and draft.present(s)}
    while distil(draft, backend, students):
        pass
    return slices


def _candidate(
    draft: Draft,
    students: Sequence[int],
    teachers: Sequence[str],
    failed: Mapping[str, Failure],
    slices: dict[int, range],
) -> Candidate:
    relabelled = [client for client in teachers if client not in failed]
    done = report(draft, students, relabelled, slices).model_copy(update={"absent": sorted(failed) or None})
    work = _taught_rows(draft, relabelled) / max(1, _taught_rows(draft, draft.eligible)) if relabelled else 0.0
    return Candidate(
        "exact", draft.staged, draft.retired, client_rounds=int(bool(relabelled)), client_work=work, report=done
    )


def _taught_rows(draft: Draft, clients: Iterable[str]) -> int:
    """Count all the rows of these teachers, though one that had a checkpoint trained on fewer."""
    stored = (labels for client in clients if (labels := draft.get(LABELS, client)) and labels.file)
    return sum(int(draft.folder.store.read(labels)[COUNTS].sum()) for labels in stored)
