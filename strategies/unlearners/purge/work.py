"""The work that a request costs, as its dry run foresees it and its receipt records it."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedunlearn.strategies.purge.stored import SHARD, Stored
from fedunlearn.strategies.unlearners.base import Report


class WorkReport(Report, frozen=True):
    students: list[int]
    teachers_retrained: list[str]
    slices_retrained: dict[str, str]
    passes: int
    """A pass is one transfer row through one student, forwards and backwards."""
    passes_for_every_student: int
    absent: list[str] | None = None


def survives(stored: Stored, student: int) -> bool:
    """Say whether a student keeps both a teacher and transfer rows."""
    notes = stored.artefacts[SHARD, str(student)].notes
    rows = notes["ends"][-1] + notes["gaps"] - len(stored.gaps(student))
    return bool(rows) and not stored.eligible.isdisjoint(stored.plan.teachers(student))


def first_touched(stored: Stored, student: int) -> int:
    present = stored.present(student)
    labelled = (stored.plan.first_labelled(student, client, present) for client in filter(stored.barred, present))
    return min(stored.trained(student), stored.first_new_gap(student), *labelled)


def report(stored: Stored, students: Sequence[int], teachers: Sequence[str], slices: Mapping[int, range]) -> WorkReport:
    plan = stored.plan
    passes = {s: [plan.epochs(s, end) * end for end in _ends(stored, s)] for s in plan.students}
    return WorkReport(
        students=list(students),
        teachers_retrained=list(teachers),
        slices_retrained={str(s): f"{len(slices.get(s, ()))} of {plan.slices(s)}" for s in students},
        passes=sum(passes[s][number] for s in slices for number in slices[s]),
        passes_for_every_student=sum(sum(passes[s]) for s in plan.students if survives(stored, s)),
    )


def _ends(stored: Stored, student: int) -> list[int]:
    """Find where a student's slices end once its shard has its new gaps."""
    if not stored.has_new_gaps(student):
        return stored.ends(student)
    shard = stored.shard(student)
    return stored.plan.ends(student, shard.keys[~np.isin(shard.keys, stored.gaps(student))])
