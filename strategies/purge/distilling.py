"""Training students from the stored soft labels, on the server."""

import math
from collections.abc import Iterable, Iterator

import torch

from fedunlearn.core.state_dicts import sha256
from fedunlearn.methods.purge import labels
from fedunlearn.serving.purge import teaching_plan
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.store import client_source
from fedunlearn.strategies.backend import Backend, NobodyOnline
from fedunlearn.strategies.purge.draft import COUNTS, Draft
from fedunlearn.strategies.purge.stored import LABELS, Stored
from fedunlearn.strategies.purge.student import StudentJob
from fedunlearn.system import compute

MAX_JOBS = 8
"""The most jobs for one student. Each reads all of its labels, so with many slices a job takes several."""


def distil(draft: Draft, backend: Backend, students: Iterable[int]) -> bool:
    """Train as many of these students as can train at once, for some slices. Say whether any was ready."""
    ready = [student for student in students if not draft.awaits_teachers(student) and draft.left(student)]
    host = backend if len(ready) > 1 else NobodyOnline()  # one job needs no workers
    jobs = [
        student_job(draft, student, draft.left(student)[: math.ceil(draft.plan.slices(student) / MAX_JOBS)])
        for student in ready[: host.parallelism()]
    ]
    for given, checkpoints in zip(jobs, host.run_jobs(jobs), strict=True):
        student, present = given.student, draft.present(given.student)
        for number, checkpoint in zip(given.slices, checkpoints, strict=True):
            sources, here = _sources(draft, student, number, present), [compute.machine(draft.folder.settings)]
            draft.put(draft.checkpoint_name(student, number), checkpoint, sources, machines=here)
    return bool(ready)


def student_job(stored: Stored, student: int, slices: range) -> StudentJob:
    store, plan = stored.folder.store, stored.plan
    shard, ends, present = stored.shard(student), stored.ends(student), stored.present(student)
    place = {client: position for position, client in enumerate(present)}
    taught = [store.read(stored.artefacts[LABELS, client]) for client in place]
    kept = torch.tensor(shard.kept)
    soft = torch.stack([tensors[str(student)][kept] for tensors in taught])
    counts = torch.stack([tensors[COUNTS] for tensors in taught])
    targets = []
    for number, (start, end) in enumerate(zip([0, *ends], ends[: slices.stop], strict=False)):
        chosen = [place[client] for client in plan.labellers(student, number, present)]
        targets.append(labels.mix(soft[chosen, start:end], counts[chosen]))
    before = stored.artefacts[stored.checkpoint_name(student, slices.start - 1)] if slices.start else None
    return StudentJob(
        stored.folder.config, student, shard.x[kept], torch.cat(targets), shard.keys[shard.kept], ends,
        [plan.epochs(student, end) for end in ends], slices, store.read(before) if before else None,
    )  # fmt: skip


def recompute(folder: RunFolder) -> Iterator[str]:
    """Train every student again from its first slice, and say where the bytes first differ from those stored."""
    for student in teaching_plan(folder).students:
        with folder.database.transaction(write=False):  # a live process may be replacing the files
            stored = Stored(folder)
            if not (slices := range(stored.trained(student))):
                continue
            if not stored.present(student):
                yield f"student {student} has checkpoints, but no teacher's soft labels."
                continue
            again = student_job(stored, student, slices)
            expected = [sha256(folder.store.read(stored.artefacts[stored.checkpoint_name(student, n)])) for n in slices]
        for number, checkpoint in enumerate(again.checkpoints()):
            if sha256(checkpoint) != expected[number]:
                yield (
                    f"student {student} is not what its stored soft labels give, from slice {number + 1} on. "
                    "Another kind of processor, or another version of torch, also gives other bytes."
                )
                break


def _sources(stored: Stored, student: int, number: int, present: set[str]) -> list[str]:
    """Name the checkpoint before, and the teachers that this slice adds to it."""
    teachers = set(stored.plan.labellers(student, number, present))
    if not number:
        return [*map(client_source, teachers)]
    added = teachers.difference(stored.plan.labellers(student, number - 1, present))
    return [stored.artefacts[stored.checkpoint_name(student, number - 1)].name, *map(client_source, added)]
