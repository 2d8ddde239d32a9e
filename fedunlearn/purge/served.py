"""The served model of a purge run: whichever students are in the store."""

from typing import Any

from torch import nn

from fedunlearn.ledger.folder import RunFolder
from fedunlearn.purge import ensemble
from fedunlearn.purge.plan import Plan

STUDENT = "student"


class ServedEnsemble:
    def __init__(self, folder: RunFolder) -> None:
        self._brief, eligible = folder.brief, folder.standing().eligible
        students = {int(student.key): folder.store.read(student) for student in folder.store.all(STUDENT)}
        self.tensors = ensemble.join(students, folder.settings.purge.temperature)
        self.rounds = min(len(students), 1)  # teachers are asked once
        self.details: dict[str, Any] = {
            "student_of": {c: student for c, student in Plan.of(folder).student_of.items() if c in eligible},
            "students_served": sorted(students),
        }

    def module(self) -> nn.Module:
        return ensemble.assemble(self._brief, self.tensors)
