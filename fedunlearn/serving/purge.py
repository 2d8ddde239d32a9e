"""The served model of a purge run: whichever students are in the store."""

from functools import partial
from typing import Any

from torch import nn

from fedunlearn.methods.purge import ensemble
from fedunlearn.methods.purge.plan import TeachingPlan
from fedunlearn.models.building import rebuild
from fedunlearn.storage.folder import RunFolder

STUDENT = "student"
SLOTS = "purge slots"
"""The ledger's fact that says how long the roster was at the start."""


def teaching_plan(folder: RunFolder) -> TeachingPlan:
    """Work out who teaches whom. A site that joins later has no slot, as one more would move every other."""
    roster, settings = folder.manifest.clients[: folder.database.fact(SLOTS)], folder.settings
    return TeachingPlan(roster, settings.purge, settings.seed)


class ServedEnsemble:
    def __init__(self, folder: RunFolder) -> None:
        self._config, eligible = folder.config, folder.exclusions().eligible
        students = {int(student.key): folder.store.read(student) for student in folder.store.all(STUDENT)}
        self.tensors = ensemble.join(students, folder.settings.purge.temperature)
        self.rounds = min(len(students), 1)  # teachers are asked once
        self.details: dict[str, Any] = {
            "student_of": {c: student for c, student in teaching_plan(folder).student_of.items() if c in eligible},
            "students_served": sorted(students),
        }

    def module(self) -> nn.Module:
        return ensemble.assemble(partial(rebuild, self._config), self.tensors)
