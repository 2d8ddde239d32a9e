"""The retrains that models are judged against."""

import tempfile
import time
from pathlib import Path

from torch import nn

from fedunlearn import compute
from fedunlearn.audit.results import Curve, Seed, Trial
from fedunlearn.audit.verdicts import Jury
from fedunlearn.ledger.folder import RunFolder
from fedunlearn.ledger.rounds import Round, RoundLog
from fedunlearn.ledger.store import Store
from simulations.studies.material import Material
from simulations.studies.references import Retrainer

REORDERED, INDEPENDENT = 4, 2
"""Retrains for the noise floor, and from other initial weights."""
TOOK_HOLD = 0.1
"""How far above the retrain's a lesson must be for its removal to show anything."""


class Panel:
    """`before` is the model that saw the targets, where there is one. `quick` takes three retrains fewer."""

    def __init__(self, retrainer: Retrainer, material: Material, before: nn.Module | None, quick: bool = False) -> None:
        self._folder, exam, targets = retrainer.folder, material.exam(before), material.targets
        self.curve, self.retrained_curve = material.curve, Curve()
        reordered, independent = (REORDERED - 1, 0) if quick else (REORDERED, INDEPENDENT)
        if self._folder.settings.strategy == "purge":  # it is exact, and has no gap for a noise floor to excuse
            reordered = independent = 0
        with compute.reproducible(self._folder.settings):
            started = time.perf_counter()
            self.retrained = retrainer.train(targets, material.tracing(self.retrained_curve))
            self._seconds = time.perf_counter() - started
            self.jury = Jury(
                exam,
                exam.read(self.retrained),
                [exam.read(retrainer.train(targets, order_seed=n + 1)) for n in range(reordered)],
                [exam.outputs(retrainer.train(targets, order_seed=n + 1, init_seed=n + 1)) for n in range(independent)],
                exam.read(before) if before else None,
                self._folder.brief.data.classes,
            )
            self.before = self.jury.judge("before", before) if before else None

    def judge(self, method: str, model: nn.Module, **more: object) -> Trial:
        with compute.reproducible(self._folder.settings):
            return self.jury.judge(method, model).model_copy(update=more)

    def seed(self, trials: list[Trial], before_curve: Curve) -> Seed:
        before = self.before and self.before.model_copy(update={"curve": before_curve})
        lesson = before.findings.get("lesson") if before else None
        marked = bool(before and before.verdict == "outside the noise")
        return Seed(
            seed=self._folder.settings.seed,
            took_hold=lesson.gap >= TOOK_HOLD if lesson else marked,
            before=before,
            retrained_curve=self.retrained_curve,
            retraining_seconds=self._seconds,
            trials=trials,
            log_seconds=log_seconds(self._folder),
            log_bytes=sum(path.stat().st_size for path in self._folder.store.folder.iterdir()),
        )


def log_seconds(folder: RunFolder) -> float | None:
    """What the round log adds to training: the last round's updates, encoded and written again, times the rounds."""
    log = RoundLog(folder)
    if folder.settings.strategy == "purge" or log.oldest > log.rounds:
        return None
    cohort = log.cohort(log.rounds)
    last = Round(
        log.rounds, cohort, log.updates(log.rounds).whole(list(range(len(cohort)))), log.checkpoint(log.rounds)
    )
    with tempfile.TemporaryDirectory() as scratch, compute.reproducible(folder.settings):
        started = time.perf_counter()
        Store(Path(scratch), folder.database).stage("updates", 0, log.encode(last))
        return (time.perf_counter() - started) * log.rounds
