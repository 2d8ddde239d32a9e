"""The strategy in which each client teaches one student, so that forgetting it retrains that student alone."""

import logging
from collections.abc import Iterable

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid

from fedunlearn.errors import FedUnlearnError
from fedunlearn.ledger.conditions import Conditions
from fedunlearn.ledger.folder import RunFolder
from fedunlearn.ledger.manifest import Manifest
from fedunlearn.messages import Evaluated
from fedunlearn.purge import transfer
from fedunlearn.purge.messages import Score
from fedunlearn.purge.plan import SLOTS, Plan
from fedunlearn.purge.served import STUDENT
from fedunlearn.serving.output import safetensors_bytes
from fedunlearn.serving.served import served
from strategies import calls
from strategies.base import RunStrategy
from strategies.grid import ClientGrid
from strategies.purge import checks, distilling
from strategies.purge.draft import Draft
from strategies.purge.stored import CHECKPOINT, DROPPED, LABELS, SHARD, Stored
from strategies.purge.teaching import Teaching, go_on_without

logger = logging.getLogger("fedunlearn")

MOST_TEACHING_STEPS = 32


class Distillation(RunStrategy):
    """Each of Flower's rounds is one step: some teachers' labels, or, once all are in, some students' lessons.

    The students are in the run folder, so no ArrayRecord passes from round to round.
    """

    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder)
        self._failed: dict[str, str] = {}
        """Teachers that gave no labels. The next process asks them again."""
        self._step: tuple[Draft, Teaching, Grid] | None = None
        self._scoring: list[str] = []

    @classmethod
    def check(cls, manifest: Manifest) -> None:
        checks.check_teachers(manifest)
        checks.check_transfer(manifest)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        draft = Draft(self.folder)
        draft.scrub(draft.plan.students)
        due = self._due(draft)
        if due and not self.folder.manifest.deployed:  # real sites all work at once
            lanes = grid.lanes() if isinstance(grid, ClientGrid) else len(due)
            due = due[: lanes * (1 + len(draft.plan.roster) // (lanes * MOST_TEACHING_STEPS))]
        self._step = draft, Teaching(draft, due), grid
        return self._step[1].messages

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[None, MetricRecord]:
        assert self._step
        (draft, teaching, grid), self._step = self._step, None
        failed = teaching.take(replies)
        self._failed |= failed
        if failed and draft.eligible <= self._failed.keys() and not self.folder.store.all(LABELS):
            reasons, self._failed = self._failed, {}
            raise calls.NoClientAnswered(f"every teacher failed: {calls.first_reason(reasons)}.")
        go_on_without(draft, failed)
        if not teaching.clients:
            for client in filter(draft.barred, self._failed):
                draft.drop_labels(client)
            distilling.distil(draft, grid, draft.plan.students)
        draft.publish()
        return None, MetricRecord({"teachers": len(teaching.clients) - len(failed), "dropped": len(failed)})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        done, planned = self.progress()
        self._scoring = []
        if done < planned or self.folder.brief.data.source_sha256:  # clients of a split source hold out nothing
            return []
        data = bytearray(safetensors_bytes(served(self.folder), self.folder.brief.data))
        self._scoring = sorted(self.folder.standing().eligible.difference(self._failed))
        task = Score(ensemble=torch.frombuffer(data, dtype=torch.uint8))
        return calls.instructions(self.folder, dict.fromkeys(self._scoring, task))

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        correct = rows = 0
        for score in calls.answers(self.folder, self._scoring, replies, Evaluated).usable.values():
            correct, rows = correct + min(score.correct, score.rows), rows + score.rows
        return MetricRecord({"accuracy": correct / rows}) if rows else None

    def summary(self) -> None:
        plan = Plan.of(self.folder)
        logger.info("purge, with %d teachers and %d students", len(plan.roster), len(plan.students))

    def prepare(self) -> None:
        if self.folder.store.get(SHARD, 0) is None:
            self.folder.database.set_fact(SLOTS, len(self.folder.manifest.clients))
            draft = Draft(self.folder)
            for student, shard in enumerate(transfer.shards(draft.plan, *transfer.read(self.folder.brief))):
                draft.put_shard(student, shard)
            draft.publish()

    def progress(self) -> tuple[int, int]:
        stored = Stored(self.folder)
        plan, due = stored.plan, set(self._due(stored))
        left = len(due)
        for student in plan.students:
            unsettled = stored.tainted(student) or not due.isdisjoint(plan.teachers(student))
            left += plan.slices(student) if unsettled else len(stored.left(student))
        planned = len(stored.eligible) + sum(map(plan.slices, plan.students))
        return planned - left, planned

    def advance(self, grid: Grid) -> None:
        messages = self.configure_train(1, ArrayRecord(), ConfigRecord(), grid)
        timeout = self.folder.settings.timeout
        self.aggregate_train(1, grid.send_and_receive(messages, timeout=timeout) if messages else ())

    def conclude(self, grid: Grid) -> None:
        if late := self.folder.manifest.clients[len(Plan.of(self.folder).roster) :]:
            logger.warning("These sites came after the slots were dealt, and teach no student: %s.", ", ".join(late))
        if not self.folder.store.all(STUDENT):
            reason = f" No labels came from {calls.first_reason(self._failed)}." if self._failed else ""
            raise FedUnlearnError(f"no student has both a teacher and transfer rows, so there is no model.{reason}")

    def held_out_accuracy(self, grid: Grid) -> float | None:
        messages = self.configure_evaluate(1, ArrayRecord(), ConfigRecord(), grid)
        metrics = self.aggregate_evaluate(1, grid.send_and_receive(messages, timeout=self.folder.settings.timeout))
        return accuracy if metrics and isinstance(accuracy := metrics["accuracy"], float) else None

    def conditions(self) -> Conditions:
        stored = Stored(self.folder)
        work = (a.notes for a in stored.artefacts.values() if a.kind in (LABELS, CHECKPOINT, STUDENT))
        absent = frozenset(c for c in stored.plan.roster if stored.get(DROPPED, c) and not stored.get(LABELS, c))
        return Conditions.joined(map(Conditions.of, work)) | Conditions(absent=absent)

    def recompute(self) -> list[str]:
        return list(distilling.recompute(self.folder))

    def _due(self, stored: Stored) -> list[str]:
        askable = stored.eligible.difference(self._failed)
        return [c for c in stored.plan.roster if c in askable and (not stored.get(LABELS, c) or stored.outdated(c))]
