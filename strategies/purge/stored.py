"""What a purge run has stored, and how that falls short of who and what must now be out.

Every stored checkpoint is what the stored shard and soft labels give: whatever changes those deletes the checkpoints
that they reach. So the ledger's notes alone say what is left to do.
"""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from fedunlearn.core import seeding
from fedunlearn.methods.purge.transfer import Shard
from fedunlearn.serving.purge import STUDENT, teaching_plan
from fedunlearn.storage.exclusions import Exclusions
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.request import Request
from fedunlearn.storage.store import Artefact

SHARD, LABELS, CHECKPOINT, DROPPED = "shard", "labels", "student-checkpoint", "dropped"

Name = tuple[str, str]
"""An artefact's kind and key."""


class Stored:
    def __init__(self, folder: RunFolder, exclusions: Exclusions | None = None) -> None:
        self.folder, self.plan = folder, teaching_plan(folder)
        self.artefacts = {(a.kind, a.key): a for a in folder.store.all()}
        self.use_exclusions(exclusions or folder.exclusions())

    def use_exclusions(self, exclusions: Exclusions) -> None:
        self.exclusions, self.eligible = exclusions, exclusions.eligible.intersection(self.plan.roster)
        self._omitted_ids = exclusions.names(exclusions.omitted_transfer_rows)
        self._gaps: dict[int, seeding.Keys] = {}

    def gaps(self, student: int) -> seeding.Keys:
        """List the keys of a student's transfer rows that must be left out."""
        if student not in self._gaps:
            some = self._omitted_ids.rows or (self.exclusions.omitted_subjects and self.knows_subjects())
            self._gaps[student] = self.gaps_in(self.shard(student)) if some else np.empty(0, np.uint64)
        return self._gaps[student]

    def gaps_in(self, shard: Shard) -> seeding.Keys:
        return shard.named(self._omitted_ids, self.exclusions.omitted_subjects)

    def knows_subjects(self) -> bool:
        """Say whether the transfer set says who its rows are about."""
        return bool((shard := self.get(SHARD, 0)) and shard.notes.get("subjects"))

    def get(self, kind: str, key: str | int) -> Artefact | None:
        return self.artefacts.get((kind, str(key)))

    def shard(self, student: int) -> Shard:
        return Shard.of(self.folder.store.read(self.artefacts[SHARD, str(student)]))

    def ends(self, student: int) -> list[int]:
        return list(self.artefacts[SHARD, str(student)].notes["ends"])

    def checkpoint_name(self, student: int, number: int) -> Name:
        """Name a slice's checkpoint. The last checkpoint is the student itself."""
        last = number == self.plan.slices(student) - 1
        return (STUDENT, str(student)) if last else (CHECKPOINT, f"{student}.{number}")

    def trained(self, student: int) -> int:
        """Count a student's slices that have their checkpoint."""
        slices = self.plan.slices(student)
        return next((n for n in range(slices) if self.checkpoint_name(student, n) not in self.artefacts), slices)

    def present(self, student: int) -> set[str]:
        """Find a student's teachers whose soft labels are stored."""
        return {c for c in self.plan.teachers(student) if (labels := self.get(LABELS, c)) and labels.file}

    def left(self, student: int) -> range:
        """Find the slices that a student has yet to train. With no teacher, or no rows, there is no student."""
        exists = self.present(student) and self.ends(student)[-1]
        return range(self.trained(student), self.plan.slices(student) if exists else 0)

    def awaits_teachers(self, student: int) -> bool:
        """Say whether any of a student's teachers has not been asked yet."""
        teachers = self.eligible.intersection(self.plan.teachers(student))
        return not all(self.get(LABELS, client) or self.get(DROPPED, client) for client in teachers)

    def absent(self) -> frozenset[str]:
        """Find the teachers that the run has gone on without."""
        return frozenset(c for c in self.plan.roster if self.get(DROPPED, c) and not self.get(LABELS, c))

    def outdated(self, client: str) -> bool:
        """Say whether a teacher gave its labels under other omissions than those in force."""
        labels = self.get(LABELS, client)
        return labels is not None and dict(labels.notes) | omissions(self.exclusions, client) != labels.notes

    def barred(self, client: str) -> bool:
        """Say whether a teacher's stored labels may not be served from: it is out, or some of its rows are."""
        if not (labels := self.get(LABELS, client)):
            return False
        return client not in self.eligible or labels.notes["rows"] != omissions(self.exclusions, client)["rows"]

    def has_new_gaps(self, student: int) -> bool:
        return bool(self.artefacts[SHARD, str(student)].notes["gaps"] != len(self.gaps(student)))

    def tainted(self, student: int) -> bool:
        return self.has_new_gaps(student) or any(map(self.barred, self.plan.teachers(student)))

    def first_new_gap(self, student: int) -> int:
        """Find the first slice with a row that must go; one past the last where there is none."""
        if not self.has_new_gaps(student):
            return self.plan.slices(student)
        shard = self.shard(student)
        going = shard.keys[shard.kept & np.isin(shard.keys, self.gaps(student))]
        return int(self.plan.slice_of(student, going).min(initial=self.plan.slices(student)))

    def reached_by(self, request: Request) -> list[int]:
        """List the students that a request's target can have touched."""
        target, ids = request.target, self.exclusions.names(request.target.transfer_rows or ())
        teachers = self.plan.roster if target.label else target.clients or request.target_rounds
        reached = {student for client in teachers for student in self.plan.taught_by(client)}
        if ids.rows or (target.subjects and self.knows_subjects()):
            reached.update(s for s in self.plan.students if len(self.shard(s).named(ids, target.subjects or ())))
        return sorted(reached)

    def teachers_of(self, students: Iterable[int]) -> list[str]:
        return list(dict.fromkeys(client for student in students for client in self.plan.teachers(student)))


def omissions(exclusions: Exclusions, client: str) -> dict[str, Any]:
    """Describe what a teacher is told to leave out, as notes for the labels that it then gives."""
    rows = exclusions.omitted_rows.get(client)
    digest = hashlib.sha256(json.dumps(sorted(rows)).encode()).hexdigest() if rows else ""
    return {"rows": digest, "classes": sorted(exclusions.omitted_classes)}
