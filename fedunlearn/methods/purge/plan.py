"""The plan of which teachers teach which students, and on which rows.

Everything here follows from the roster, the seed and a row's own id. So a client that is left out leaves an empty
slot, a row that is left out leaves a gap, and nothing else moves.
"""

import math
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedunlearn.core import seeding
from fedunlearn.methods.purge.settings import PurgeSettings

USUAL_EPOCHS = 20
MIN_STEPS = 400


@dataclass(frozen=True)
class TeachingPlan:
    """Assigns teachers and rows to students.

    A student's shard has a chunk for each slot of its group. Its slices are counted across chunks, from 0.
    """

    roster: tuple[str, ...]
    settings: PurgeSettings
    seed: int

    @cached_property
    def students(self) -> range:
        return range(min(self.settings.students, len(self.roster)))

    @cached_property
    def groups(self) -> list[tuple[str, ...]]:
        """Each student's group of clients.

        >>> TeachingPlan(tuple("abcde"), PurgeSettings(students=2), seed=0).groups
        [('a', 'b', 'c'), ('d', 'e')]
        """
        parts = np.array_split(np.arange(len(self.roster)), len(self.students))
        return [self.roster[part[0] : part[-1] + 1] for part in parts]

    @cached_property
    def student_of(self) -> dict[str, int]:
        return {client: student for student, group in enumerate(self.groups) for client in group}

    def teachers(self, student: int) -> tuple[str, ...]:
        """List the clients that label a student's shard."""
        return self.roster if self.settings.labels == "every-teacher" else self.groups[student]

    def taught_by(self, client: str) -> range:
        """List the students whose shards a client labels."""
        if (student := self.student_of.get(client)) is None:
            return range(0)
        return self.students if self.settings.labels == "every-teacher" else range(student, student + 1)

    def slices(self, student: int) -> int:
        return len(self.groups[student]) * self.settings.slices

    def epochs(self, student: int, rows: int) -> int:
        """Count a student's epochs for a slice that ends `rows` into the shard."""
        return epochs_for(self.settings.student_epochs, self.slices(student), rows / self.settings.batch_size)

    def labellers(self, student: int, number: int, present: Container[str]) -> list[str]:
        """List whose soft labels slice `number` gets. If all its slots are empty, the first teacher left stands in.

        >>> plan = TeachingPlan(tuple("abcd"), PurgeSettings(students=1), seed=0)
        >>> ["".join(plan.labellers(0, number, present="bd")) for number in range(4)]
        ['b', 'b', 'b', 'bd']
        """
        teachers, chunk = self.teachers(student), number // self.settings.slices
        slots = {
            "incremental": slice(chunk + 1),
            "one-teacher": slice(chunk, chunk + 1),
            "every-teacher": slice(None),
        }[self.settings.labels]
        return [c for c in teachers[slots] if c in present] or [c for c in teachers if c in present][:1]

    def first_labelled(self, student: int, client: str, present: Container[str]) -> int:
        """Find the first slice that changes when `client` joins the teachers that are present, or leaves them."""
        teachers = self.teachers(student)
        slot = teachers.index(client)
        stands_in = not any(earlier in present for earlier in teachers[:slot])
        return 0 if stands_in or self.settings.labels == "every-teacher" else slot * self.settings.slices

    def shard_of(self, keys: seeding.Keys) -> NDArray[np.int64]:
        return assign_parts(keys, len(self.students), self.seed, "shard")

    def slice_of(self, student: int, keys: seeding.Keys) -> NDArray[np.int64]:
        return assign_parts(keys, self.slices(student), self.seed, "slice")

    def ends(self, student: int, keys: seeding.Keys) -> list[int]:
        """Count, for each slice, how many of these rows of the shard there are up to its end."""
        return list(np.bincount(self.slice_of(student, keys), minlength=self.slices(student)).cumsum().tolist())


def assign_parts(keys: seeding.Keys, parts: int, *names: str | int) -> NDArray[np.int64]:
    """Assign each row to a part at random, by its own key alone."""
    return (seeding.uniform(keys, *names) * parts).astype(np.int64)


def epochs_for(epochs: int | None, slices: int, batches: float) -> int:
    """Count one slice's epochs, so that training on all slices so far, after each, costs `epochs` over them all.

    >>> epochs_for(120, slices=1, batches=50), epochs_for(120, slices=4, batches=50)
    (120, 48)

    `None` stands for the usual number, or more where there are too few `batches` so far to learn anything in those.

    >>> epochs_for(None, slices=1, batches=50), epochs_for(None, slices=1, batches=2)
    (20, 200)
    """
    if epochs:
        return math.ceil(2 * epochs / (slices + 1))
    return max(epochs_for(USUAL_EPOCHS, slices, batches), math.ceil(MIN_STEPS / slices / max(1, math.ceil(batches))))


def speedup(students: int, chunks: int, slices: int) -> float:
    """Compute the mean saving on a teacher's request, against retraining every student.

    >>> [round(speedup(students, 32 // students, slices=1), 1) for students in (8, 16, 32)]
    [10.7, 19.2, 32.0]
    """
    c, r = chunks, slices
    return students * (6 * c**2 * r + 6 * c) / (4 * c**2 * r + 3 * c * r + 3 * c - r + 3)
