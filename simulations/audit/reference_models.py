"""The retrains that models are judged against."""

import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import nn

from fedunlearn.evaluation.results import Curve, Seed, Trial
from fedunlearn.evaluation.verdicts import RetrainTest
from fedunlearn.simulations.audit.retraining import Retrainer
from fedunlearn.simulations.audit.splits import EvalSplits
from fedunlearn.storage import disk
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.rounds import RoundLog
from fedunlearn.storage.update_writer import UpdateWriter
from fedunlearn.system import compute

REORDERED, INDEPENDENT = 4, 2
"""Retrains for the noise floor, and from other initial weights."""
MIN_LESSON_GAP = 0.1
"""How far above the retrain's a lesson must be for its removal to show anything."""


class ReferenceModels:
    """The retrains that judge a model. `before` saw the targets, if any did. `quick` takes three retrains fewer."""

    def __init__(self, retrainer: Retrainer, splits: EvalSplits, before: nn.Module | None, quick: bool = False) -> None:
        self._folder, evaluator, targets = retrainer.folder, splits.evaluator(before), splits.targets
        self.curve, self.retrained_curve = splits.curve, Curve()
        reordered, independent = (REORDERED - 1, 0) if quick else (REORDERED, INDEPENDENT)
        if not self._folder.settings.averages:  # it is exact, and has no gap for a noise floor to excuse
            reordered = independent = 0
        with compute.reproducible(self._folder.settings):
            started = time.perf_counter()
            self.retrained = retrainer.train(targets, splits.tracing(self.retrained_curve))
            self._seconds = time.perf_counter() - started
            reference, train = evaluator.read(self.retrained), partial(retrainer.train, targets)
            floor = [evaluator.read(train(order_seed=n + 1)) for n in range(reordered)]
            others = [evaluator.outputs(train(order_seed=n + 1, init_seed=n + 1)) for n in range(independent)]
            old = evaluator.read(before) if before else None
            self.test = RetrainTest(evaluator, reference, floor, others, old)
            self.before = self.test.judge("before", before) if before else None

    def judge(self, method: str, model: nn.Module, **more: object) -> Trial:
        with compute.reproducible(self._folder.settings):
            return self.test.judge(method, model).model_copy(update=more)

    def seed(self, trials: list[Trial], before_curve: Curve) -> Seed:
        before = self.before and self.before.model_copy(update={"curve": before_curve})
        lesson = before.findings.get("lesson") if before else None
        marked = bool(before and before.verdict == "outside the noise")
        return Seed(
            seed=self._folder.settings.seed,
            took_hold=lesson.gap >= MIN_LESSON_GAP if lesson else marked,
            before=before,
            retrained_metrics=self.test.retrained.metrics,
            retrained_curve=self.retrained_curve,
            retraining_seconds=self._seconds,
            trials=trials,
            log_seconds=log_seconds(self._folder),
            log_bytes=sum(path.stat().st_size for path in self._folder.store.folder.iterdir()),
        )


def log_seconds(folder: RunFolder) -> float | None:
    """Estimate the time that the round log adds to training, by encoding and writing the last round again."""
    log = RoundLog(folder)
    if not folder.settings.averages or log.oldest > log.rounds:
        return None
    cohort, seconds = log.cohort(log.rounds), 0.0
    with tempfile.TemporaryDirectory() as scratch, compute.reproducible(folder.settings):
        destination = replace(log.writer(log.rounds, cohort).destination, folder=Path(scratch))
        writer = UpdateWriter(destination, len(cohort))
        for clients, updates in log.updates(log.rounds).in_groups():
            started = time.perf_counter()
            writer.add(clients, [cohort[client].rows for client in clients], updates)
            seconds += time.perf_counter() - started
        started = time.perf_counter()
        for part in writer.close().parts:
            disk.sync(destination.folder / part.file)
        return (seconds + time.perf_counter() - started) * log.rounds
