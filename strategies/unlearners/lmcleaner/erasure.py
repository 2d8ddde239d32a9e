"""One erasure: a sweep, its check, and what its receipt says."""

import math
import statistics
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch

from fedunlearn.core import seeding
from fedunlearn.core.tensors import finite
from fedunlearn.errors import FedUnlearnError
from fedunlearn.methods.lmcleaner import quality, schedule
from fedunlearn.methods.lmcleaner.constants import BLOWN_UP, CALIBRATED_ROUNDS, JUDGES, LOSS_RATIO, MAX_GUESSED
from fedunlearn.methods.lmcleaner.guessing import Guesses, Responses
from fedunlearn.methods.lmcleaner.messages import MeasureDivergence
from fedunlearn.methods.lmcleaner.probes import typical_errors
from fedunlearn.methods.lmcleaner.settings import CurvatureMode
from fedunlearn.storage.request import Request
from fedunlearn.strategies import calls
from fedunlearn.strategies.averaging import Averaging
from fedunlearn.strategies.backend import Backend
from fedunlearn.strategies.qualifications import EARLIER_ERASURE, names
from fedunlearn.strategies.unlearners.base import Candidate, Report
from fedunlearn.strategies.unlearners.lmcleaner.history import CONDITION, History, Noise
from fedunlearn.strategies.unlearners.lmcleaner.plan import SweepPlan
from fedunlearn.strategies.unlearners.lmcleaner.rerunning import CheckFailed, Reruns
from fedunlearn.strategies.unlearners.lmcleaner.sweep import Ending, Sweep
from fedunlearn.system.console import logger

DOUBTED = "The log does not vouch for this correction, whose accuracy may be far off. `--method retrain` replaces it."
DIVERGES = "training diverges without the target, even when every round is run again."
STOOD_IN = "No answer came from {} when rounds were run again, so logged updates stood in."
ON_A_CORRECTION = (
    "Every round that used these rows was run again without them, but from a model that an earlier, approximate "
    "erasure had corrected, and that correction may have drawn on them."
)
OWED = (
    "An erased client probed {} of the logged rounds for an earlier erasure, and its response is still in their shift. "
    "The next erasure with probes takes it out, and so does `--method retrain`."
)


class CorrectionReport(Report, frozen=True):
    curvature: CurvatureMode
    from_round: int
    replayed: int
    probed: int
    checked: bool
    rejected: list[dict[str, Any]]
    """The attempts that failed their check."""
    escalated_at: int | None = None
    absent: list[str] | None = None
    noise: Noise | None = None
    agreement: float | None = None
    loss_ratio: float | None = None
    estimated_kl: float | None = None
    guessed: float | None = None
    vouches: bool | None = None
    follow_up: Literal["owed"] | None = None


@dataclass
class Erasure:
    strategy: Averaging
    backend: Backend
    request: Request
    mode: CurvatureMode
    _rows_trained: int = 0
    _rejected: list[dict[str, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.log, self._earlier = self.strategy.log, History.of(self.strategy.folder)

    def from_the_log(self, plan: SweepPlan, responses: Responses, note: str, owed: bool = False) -> Candidate | None:
        """Correct with no client's help but the owners'. One that is `owed` a check needs the log to vouch for it."""
        sweep, size = self._sweep(plan.ending_with(0), responses), self.log.layout.weights_size
        end, logged = self._run(sweep)[:size], self.log.checkpoint(self.log.rounds).weights[:size]
        if end.norm() > BLOWN_UP * logged.norm():
            raise FedUnlearnError("the correction blew up. Let clients run rounds again, or use secant curvature.")
        assert sweep.guesses
        share = quality.guessed_share(sweep.guesses.total, self.log.checkpoint(0).weights[:size], logged)
        guessed = math.hypot(share, self._earlier.guessed)  # unchecked doubts add up
        vouches = guessed <= MAX_GUESSED
        details = {"checked": False, "note": note, "guessed": round(guessed, 4), "vouches": vouches}
        if not owed:
            return self._candidate(sweep, details, [] if vouches else [DOUBTED])
        if not vouches:
            return None
        return replace(self._candidate(sweep, details | {"follow_up": "owed"}), outcome="unchecked")

    def with_clients(self, plan: SweepPlan, responses: Responses | None, escalate: bool) -> Candidate:
        """Correct with probes, or `responses` in their place. If the check fails, it may `escalate` to retraining."""
        sweep = self._sweep(plan, responses)
        try:
            if not finite(self._run(sweep)):
                raise CheckFailed("the corrected weights are not finite.")
            return self._candidate(sweep, self._checked(sweep))
        except CheckFailed as failure:
            self.strategy.folder.store.discard(sweep.staged)
            if plan.is_all_real:
                raise FedUnlearnError(DIVERGES) from None
            if not escalate:
                raise FedUnlearnError(f"the correction failed its check: {failure} Raise --effort.") from None
            logger.info("The correction failed its check: %s", failure)
            self._rejected.append({"replayed": sweep.real_rounds, "cause": str(failure)})
        return self.with_clients(plan.all_real(), None, escalate=False)

    def _sweep(self, plan: SweepPlan, responses: Responses | None) -> Sweep:
        alone = plan.last == 0 and bool(responses)
        reruns = Reruns(self.strategy, self.backend, plan.cohorts, plan.owners.keys(), alone)
        add_noise = partial(self._earlier.add_noise, self.request) if self.request.epsilon else None
        return Sweep(
            self.strategy, self.backend, plan, reruns, Guesses(responses, plan.rounds) if responses else None, add_noise
        )

    def _run(self, sweep: Sweep) -> torch.Tensor:
        try:
            return sweep.run().weights
        finally:
            self._rows_trained += sweep.reruns.rows_trained

    def _checked(self, sweep: Sweep) -> dict[str, Any]:
        """Check a sweep, and report only what was measured. Where every round was real, there is nothing to doubt."""
        ending = None if self.log.settings.privacy.noise else sweep.ending  # private clients give no loss and no KL
        details = dict[str, Any](checked=sweep.exact or ending is not None)
        if self._rejected:
            details["note"] = f"The correction failed its check, so {sweep.real_rounds} rounds were run again."
        if sweep.probes.agreements:
            details["agreement"] = round(statistics.fmean(sweep.probes.agreements), 3)
        if not (sweep.exact or sweep.probed_rounds or sweep.real_rounds):
            raise CheckFailed("no client ran any round again.")
        if sweep.exact or ending is None:
            return details
        logged, cohort = self.log.cohort(ending.done.number), ending.replies.cohort
        now = {client: stats.loss for client, stats in cohort.items()}
        ratio = quality.loss_ratio({c: s.rows for c, s in cohort.items()}, now, {c: logged[c].loss for c in cohort})
        if ratio is not None and ratio > LOSS_RATIO and not sweep.plan.is_all_real and sweep.shifted_rounds:
            raise CheckFailed(f"the clients' loss rose by a factor of {ratio:.2f}.")
        return details | {"loss_ratio": ratio, "estimated_kl": self._estimate(sweep, ending)}

    def _estimate(self, sweep: Sweep, ending: Ending) -> float | None:
        """Estimate the KL divergence from retraining, in the circumstances that it is calibrated for."""
        probes, shifted = sweep.probes, len(sweep.plan.cohorts) - sweep.real_rounds
        if not sweep.probed_rounds or sweep.noise or probes.momentum or sweep.real_rounds > CALIBRATED_ROUNDS:
            return None
        earlier = 0.0 if sweep.plan.repair else self._earlier.estimated_kl  # this one's error adds to it
        if earlier is None or (one := self._error_of_a_probe(sweep.plan, ending)) is None:
            return None
        agreement = statistics.fmean(probes.agreements)
        own = quality.estimated_kl(one, shifted, sweep.updates_redone, sweep.real_rounds, agreement)
        return float(f"{own + earlier:.2g}")

    def _error_of_a_probe(self, plan: SweepPlan, ending: Ending) -> float | None:
        """Measure how far one probe's typical error moves the outputs, as a KL divergence on retained rows."""
        log, done, replies = self.log, ending.done, ending.replies
        clients = sorted(
            replies.updates.keys() - plan.gone_in(done.number),
            key=lambda client: (-replies.cohort[client].rows, client),
        )
        if len(clients) < 3 or self.strategy.folder.manifest.wrapped:  # with two, each would learn the other's
            return None
        logged, judges, change = log.updates(done.number), clients[:JUDGES], log.change(done)
        responses = (replies.updates[client]() - logged.one(client) for client in clients)
        draws = (seeding.generator(log.settings.seed, "estimate", judge) for judge in judges)
        signs = torch.stack([torch.from_numpy(rng.choice([-1.0, 1.0], len(clients))) for rng in draws])
        errors = typical_errors(responses, [replies.cohort[client].rows for client in clients], signs)
        tasks = {
            judge: MeasureDivergence(weights=done.end.weights, other=log.step(ending.start, change + error).weights)
            for judge, error in zip(judges, errors, strict=True)
        }
        scores = calls.ask(self.strategy.folder, self.backend, tasks).usable.values()
        return statistics.fmean(score.kl for score in scores) if scores else None

    def _candidate(self, sweep: Sweep, found: dict[str, Any], limits: list[str] | None = None) -> Candidate:
        plan, limits = sweep.plan, list(limits or ())
        if self.request.epsilon and not (sweep.exact or sweep.noise):
            raise FedUnlearnError("the correction that noise would have to cover is gone. Use --method retrain.")
        report = CorrectionReport(
            curvature=self.mode, from_round=plan.rounds.start, replayed=sweep.real_rounds, probed=sweep.probed_rounds,
            escalated_at=sweep.escalated_at, absent=sorted(sweep.reruns.away) or None, noise=sweep.noise,
            rejected=self._rejected, **found,
        )  # fmt: skip
        multipliers = [*self._earlier.multipliers, *([sweep.noise.multiplier] if sweep.noise else [])]
        errors = {"guessed": report.guessed or 0, "estimated_kl": report.estimated_kl, "corrected_at": self.log.rounds}
        history = History(**errors, multipliers=multipliers)
        replayed = not (sweep.exact or sweep.shifted_rounds or sweep.noise)  # on top of earlier corrections
        if replayed and plan.rounds.start > min(plan.retraining, default=0):
            history = self._earlier
        exact = replayed and self._earlier.owes_nothing_to(self.strategy.folder, self.request)
        limits += [EARLIER_ERASURE if exact else ON_A_CORRECTION] * (replayed and bool(plan.owners))
        limits += [STOOD_IN.format(names(sweep.reruns.away))] if sweep.reruns.away else []
        limits += [f"Epsilon is conditional on {CONDITION}."] if sweep.noise else []
        limits += [OWED.format(sweep.owed_rounds)] if sweep.owed_rounds else []
        share = self._rows_trained / max(1, schedule.work(plan.retraining))
        return Candidate(
            "exact" if sweep.exact or exact else "approximate",
            [*sweep.staged, history.stage(self.strategy.folder)],
            client_rounds=math.ceil(round(share * len(plan.retraining), 6)),
            client_work=self._rows_trained / max(1, plan.full_work),
            report=report,
            qualifications=limits,
        )
