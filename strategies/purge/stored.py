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
from fedunlearn.storage.request import Target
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
        keys = seeding.keys_for(exclusions.omitted_transfer_rows)
        owners = self.plan.shard_of(keys)
        self.gaps = [keys[owners == student] for student in self.plan.students]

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
        return bool(self.artefacts[SHARD, str(student)].notes["gaps"] != len(self.gaps[student]))

    def tainted(self, student: int) -> bool:
        return self.has_new_gaps(student) or any(map(self.barred, self.plan.teachers(student)))

    def first_new_gap(self, student: int) -> int:
        """Find the first slice with a row that must go; one past the last where there is none."""
        if not self.has_new_gaps(student):
            return self.plan.slices(student)
        shard = self.shard(student)
        going = shard.keys[shard.kept & np.isin(shard.keys, self.gaps[student])]
        return int(self.plan.slice_of(student, going).min(initial=self.plan.slices(student)))

    def reached_by(self, target: Target) -> list[int]:
        """List the students that a target can have touched."""
        if target.transfer_rows:
            return sorted(set(self.plan.shard_of(seeding.keys_for(target.transfer_rows)).tolist()))
        return sorted({s for client in target.clients or self.plan.roster for s in self.plan.taught_by(client)})

    def teachers_of(self, students: Iterable[int]) -> list[str]:
        return list(dict.fromkeys(client for student in students for client in self.plan.teachers(student)))


def omissions(exclusions: Exclusions, client: str) -> dict[str, Any]:
    """Describe what a teacher is told to leave out, as notes for the labels that it then gives."""
    rows = exclusions.omitted_rows.get(client)
    digest = hashlib.sha256(json.dumps(sorted(rows)).encode()).hexdigest() if rows else ""
    return {"rows": digest, "classes": sorted(exclusions.omitted_classes)}
