"""The strategy in which each client teaches one student, so that forgetting it retrains that student alone."""

from collections.abc import Sequence

import numpy as np
import torch

from fedunlearn.core import keyed_ids
from fedunlearn.core.failures import Failure, first_reason
from fedunlearn.core.messages import Located
from fedunlearn.errors import FedUnlearnError
from fedunlearn.methods.purge import transfer
from fedunlearn.methods.purge.messages import Score
from fedunlearn.serving.output import safetensors_bytes
from fedunlearn.serving.purge import SLOTS, STUDENT, teaching_plan
from fedunlearn.serving.served import served
from fedunlearn.storage.conditions import Conditions
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.manifest import Manifest
from fedunlearn.strategies import calls
from fedunlearn.strategies.backend import Backend, NobodyOnline
from fedunlearn.strategies.base import RunStrategy
from fedunlearn.strategies.calls import Call
from fedunlearn.strategies.purge import checks, distilling
from fedunlearn.strategies.purge.draft import Draft
from fedunlearn.strategies.purge.stored import CHECKPOINT, LABELS, SHARD, Stored
from fedunlearn.strategies.purge.teaching import ask_teachers, go_on_without
from fedunlearn.strategies.purge.transfer_rows import read_transfer_rows
from fedunlearn.system.console import logger

MAX_TEACHING_STEPS = 32


class Distillation(RunStrategy):
    """Trains in steps. Each is some teachers' labels or, once all are in, some slices of some students."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder)
        self._failed: dict[str, Failure] = {}
        """Teachers that gave no labels. The next process asks them again."""

    @classmethod
    def check(cls, manifest: Manifest) -> None:
        manifest.config.data.require_classifier('strategy = "purge"')
        checks.check_teachers(manifest)
        checks.check_transfer(manifest)

    @classmethod
    def own_rows(cls, folder: RunFolder, subjects: Sequence[str]) -> Located:
        if not subjects or not (stored := Stored(folder)).knows_subjects():
            return super().own_rows(folder, subjects)
        shards = (stored.shard(student).subjects for student in stored.plan.students)
        about = np.concatenate([subjects for subjects in shards if subjects is not None])
        rows = int(np.isin(about, wanted := keyed_ids.prefixes(subjects)).sum())
        return Located(rows=rows, trained_rows=rows, found=np.flatnonzero(np.isin(wanted, about)).tolist())

    def training(self, backend: Backend | None) -> Call[None]:
        draft = Draft(self.folder)
        draft.scrub(draft.plan.students)
        due = self._due(draft)
        if len(due) > 1 and backend and not self.folder.manifest.deployed:  # real sites all work at once
            workers = backend.parallelism()
            due = due[: workers * (1 + len(draft.plan.roster) // (workers * MAX_TEACHING_STEPS))]

        def finish(failed: dict[str, Failure]) -> None:
            self._failed |= failed
            if failed and draft.eligible <= self._failed.keys() and not self.folder.store.all(LABELS):
                reasons, self._failed = self._failed, {}
                raise calls.NoClientAnswered(f"every teacher failed: {first_reason(reasons)}.")
            go_on_without(draft, failed)
            if not due:
                for client in filter(draft.barred, self._failed):
                    draft.drop_labels(client)
                distilling.distil(draft, backend or NobodyOnline(), draft.plan.students)
            draft.publish()

        return ask_teachers(draft, due).then(finish)

    def evaluation(self) -> Call[dict[str, float]]:
        done, planned = self.progress()
        if done < planned or self.folder.config.data.source_sha256:  # clients of a split source hold out nothing
            return self._pooled({})
        data = bytearray(safetensors_bytes(served(self.folder), self.folder.config.data))
        task = Score(ensemble=torch.frombuffer(data, dtype=torch.uint8))
        return self._pooled(dict.fromkeys(sorted(self.folder.exclusions().eligible.difference(self._failed)), task))

    def prepare(self) -> None:
        if self.folder.store.get(SHARD, 0) is None:
            self.folder.database.set_fact(SLOTS, len(self.folder.manifest.clients))
            draft = Draft(self.folder)
            for student, shard in enumerate(
                transfer.shards(draft.plan, *read_transfer_rows(self.folder.config, self.folder.id_key()))
            ):
                draft.put_shard(student, shard)
            draft.publish()

    def progress(self) -> tuple[int, int]:
        stored = Stored(self.folder)
        plan, due = stored.plan, set(self._due(stored))
        left = len(due)
        for student in plan.students:
            outdated = stored.tainted(student) or not due.isdisjoint(plan.teachers(student))
            left += plan.slices(student) if outdated else len(stored.left(student))
        planned = len(stored.eligible) + sum(map(plan.slices, plan.students))
        return planned - left, planned

    def conclude(self) -> None:
        if late := self.folder.manifest.clients[len(teaching_plan(self.folder).roster) :]:
            logger.warning("These sites came after the slots were assigned, and teach no student: %s.", ", ".join(late))
        if not self.folder.store.all(STUDENT):
            reason = f" No labels came from {first_reason(self._failed)}." if self._failed else ""
            raise FedUnlearnError(f"no student has both a teacher and transfer rows, so there is no model.{reason}")

    def conditions(self) -> Conditions:
        stored = Stored(self.folder)
        work = (a.notes for a in stored.artefacts.values() if a.kind in (LABELS, CHECKPOINT, STUDENT))
        return Conditions.joined(map(Conditions.of, work)) | Conditions(absent=stored.absent())

    def recompute(self) -> list[str]:
        return list(distilling.recompute(self.folder))

    def _due(self, stored: Stored) -> list[str]:
        askable = stored.eligible.difference(self._failed)
        return [c for c in stored.plan.roster if c in askable and (not stored.get(LABELS, c) or stored.outdated(c))]
