"""`purge`: roll each affected student back to before the target, and train it on from there."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedunlearn.core.failures import Cause, Failure, first_reason
from fedunlearn.data.row_index import unknown_rows
from fedunlearn.errors import FedUnlearnError, Refused
from fedunlearn.methods.purge import transfer
from fedunlearn.serving.purge import STUDENT
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.request import Request, Target
from fedunlearn.strategies.backend import Backend
from fedunlearn.strategies.calls import UnknownRows
from fedunlearn.strategies.purge.distilling import distil
from fedunlearn.strategies.purge.draft import COUNTS, Draft
from fedunlearn.strategies.purge.stored import LABELS, SHARD, Stored
from fedunlearn.strategies.purge.strategy import Distillation
from fedunlearn.strategies.purge.teaching import ask_teachers, go_on_without
from fedunlearn.strategies.purge.transfer_rows import read_transfer_rows
from fedunlearn.strategies.unlearners.base import Candidate, Unlearner
from fedunlearn.strategies.unlearners.purge.work import first_touched, report, survives
from fedunlearn.system.console import logger

UNSEARCHED = "The server's transfer set does not say who its rows are about, so it was not searched."


class PurgeUnlearner(Unlearner[Distillation]):
    """Brings each affected student in line with every accepted request, so several cost it one retraining."""

    name = "purge"
    strategy = Distillation
    promise = "exact"
    checks_rows = True

    def is_default_for(self, target: Target) -> bool:
        return target.label is None

    def refusal(self, folder: RunFolder, request: Request) -> str | None:
        target, stored = request.target, _once_accepted(folder, request)
        if not self.is_default_for(target):
            return "every teacher may have seen it. Use --method retrain."
        if not stored.get(SHARD, 0):
            return "this run has not started. Train it first."
        if target.transfer_rows:
            known = np.concatenate([stored.shard(student).keys for student in stored.plan.students])
            if problem := unknown_rows(
                target.transfer_rows, stored.exclusions.names(target.transfer_rows).unknown(known)
            ):
                return f"the transfer set is not as the request has it: {problem}"
        if not any(survives(stored, student) for student in stored.plan.students):
            return "no student would be left with both a teacher and transfer rows. Delete the run folder instead."
        return None

    def asks(self, folder: RunFolder, request: Request) -> Mapping[str, range]:
        return dict.fromkeys(self._needed(_once_accepted(folder, request), request), range(1, 2))

    def plan(self, folder: RunFolder, request: Request) -> dict[str, Any]:
        stored = _once_accepted(folder, request)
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
        draft = Draft(strategy.folder)
        students, needed, named_rows = self._students(draft, request), self._needed(draft, request), _rows(request)
        work = Retraining(draft, backend, students, self._teachers(draft, request))
        failed = work.relabel(named_rows, self.afresh)
        for client in named_rows.keys() & failed.keys():
            if failed[client].cause is Cause.UNKNOWN_ROWS:
                raise UnknownRows(f'client "{client}": {failed[client]}')
        if missing := {client: reason for client, reason in failed.items() if client in needed}:
            raise FedUnlearnError(
                f"a teacher that must retrain did not: {first_reason(missing)}. "
                "A student that forgotten rows reached stays out of the served model until it has."
            )
        go_on_without(draft, failed)
        for student in students if self.afresh else ():
            draft.roll_back(student, 0)
        return _qualified(work.candidate(failed), draft, request)

    def put_back(self, strategy: Distillation, backend: Backend, request: Request) -> Candidate:
        draft = Draft(strategy.folder)
        students = draft.reached_by(request)
        teachers = [c for c in draft.teachers_of(students) if c in draft.eligible and draft.barred(c)]
        work = Retraining(draft, backend, students, teachers)
        go_on_without(draft, work.relabel({}, afresh=False))
        work.distil()
        return Candidate(None, draft.staged, draft.retired)

    def starts_over(self, folder: RunFolder, request: Request) -> bool:
        return True

    def start_over(self, strategy: Distillation, backend: Backend, request: Request) -> Candidate | None:
        """Train from nothing.

        The stored transfer rows and labels are outdated, so it needs the file and every teacher.
        """
        draft, named_rows = Draft(strategy.folder), _rows(request)
        students, teachers = draft.plan.students, [client for client in draft.plan.roster if client in draft.eligible]
        draft.scrub(students)
        try:
            shards = list(
                transfer.shards(draft.plan, *read_transfer_rows(strategy.folder.config, strategy.folder.id_key()))
            )
        except Refused as error:
            logger.warning("The transfer rows cannot be read again: %s", error)
            return None
        if not all(np.array_equal(shards[s].keys, draft.shard(s).keys) for s in students):
            return None
        for student in students:
            draft.roll_back(student, 0)
            draft.put_shard(student, shards[student])
        work = Retraining(draft, backend, students, teachers)
        failed = work.relabel(named_rows, afresh=True)
        if any(client in named_rows or draft.get(LABELS, client) for client in failed):
            return None
        go_on_without(draft, failed)
        return _qualified(work.candidate(failed), draft, request)

    def _students(self, stored: Stored, request: Request) -> Sequence[int]:
        return stored.reached_by(request)

    def _needed(self, stored: Stored, request: Request) -> frozenset[str]:
        """Find the teachers without whose answer the request fails."""
        return stored.eligible.intersection(request.target.clients or request.target_rounds)

    def _teachers(self, stored: Stored, request: Request) -> list[str]:
        """List the needed teachers, and any of the same students' that another request is waiting for."""
        needed, eligible = self._needed(stored, request), stored.eligible
        teachers = stored.teachers_of(self._students(stored, request))
        return [client for client in teachers if client in needed or (client in eligible and stored.barred(client))]


def _once_accepted(folder: RunFolder, request: Request) -> Stored:
    """Read the store under the exclusions that apply once the request has been accepted."""
    return Stored(folder, folder.exclusions().with_request(request))


def _qualified(candidate: Candidate, stored: Stored, request: Request) -> Candidate:
    unsearched = request.target.subjects and not stored.knows_subjects()
    return replace(candidate, qualifications=[UNSEARCHED]) if unsearched else candidate


def _rows(request: Request) -> dict[str, tuple[str, ...]]:
    return dict.fromkeys(request.target.clients or (), request.target.samples) if request.target.samples else {}


@dataclass(frozen=True)
class Retraining:
    """Has some teachers label again, and trains some students to their end, all in one draft."""

    draft: Draft
    backend: Backend
    students: Sequence[int]
    teachers: Sequence[str]

    def relabel(self, named_rows: Mapping[str, tuple[str, ...]], afresh: bool) -> dict[str, Failure]:
        """Bring the students' shards and labels up to date, and return the teachers that failed, with reasons."""
        self.draft.scrub(self.students)
        if not self.teachers:
            return {}
        if len(self.teachers) > 1:
            self.backend.parallelism()
        failed = ask_teachers(self.draft, self.teachers, named_rows, afresh).on(self.backend)
        self.draft.scrub(self.students)  # more requests may have come meanwhile
        return failed

    def distil(self) -> dict[int, range]:
        """Train the students to their end, and return the slices that each needed."""
        draft = self.draft
        slices = {s: draft.left(s) for s in self.students if not draft.awaits_teachers(s) and draft.present(s)}
        while distil(draft, self.backend, self.students):
            pass
        return slices

    def candidate(self, failed: Mapping[str, Failure]) -> Candidate:
        """Train the students, and report the work."""
        draft, slices, taught = self.draft, self.distil(), [c for c in self.teachers if c not in failed]
        done = report(draft, self.students, taught, slices).model_copy(update={"absent": sorted(failed) or None})
        work = _taught_rows(draft, taught) / max(1, _taught_rows(draft, draft.eligible)) if taught else 0.0
        rounds = 1 if taught else 0
        return Candidate("exact", draft.staged, draft.retired, client_rounds=rounds, client_work=work, report=done)


def _taught_rows(draft: Draft, clients: Iterable[str]) -> int:
    """Count all the rows of these teachers, though one that had a checkpoint trained on fewer."""
    stored = (labels for client in clients if (labels := draft.get(LABELS, client)) and labels.file)
    return sum(int(draft.folder.store.read(labels)[COUNTS].sum()) for labels in stored)
