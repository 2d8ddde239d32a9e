"""One erasure: a sweep, its check, and what its receipt says."""

import logging
import math
import statistics
from dataclasses import dataclass, field
from typing import Any

import torch
from flwr.serverapp import Grid

from fedunlearn import draws
from fedunlearn.compute import finite
from fedunlearn.errors import FedUnlearnError
from fedunlearn.ledger.rounds import RoundLog
from fedunlearn.lmcleaner import quality, schedule
from fedunlearn.lmcleaner.constants import BLOWN_UP, CALIBRATED_ROUNDS, JUDGES, LOSS_RATIO, MOST_GUESSED
from fedunlearn.lmcleaner.guessing import Guesses, Responses
from fedunlearn.lmcleaner.probes import typical_error
from fedunlearn.messages import Diverge, Diverged
from fedunlearn.rules import server_rule
from strategies import calls
from strategies.averaging import Averaging
from strategies.qualifications import names
from strategies.unlearners.base import Candidate
from strategies.unlearners.lmcleaner.masking import CONDITION, Masking
from strategies.unlearners.lmcleaner.plan import Plan
from strategies.unlearners.lmcleaner.rerunning import CheckFailed, Reruns
from strategies.unlearners.lmcleaner.sweep import Ending, Sweep

logger = logging.getLogger("fedunlearn")

DOUBTED = "The log does not vouch for this correction, whose accuracy may be far off. `--method retrain` replaces it."
STOOD_IN = "No answer came from {} when rounds were run again, so logged updates stood in."
OWED = (
    "An erased client probed {} of the logged rounds for an earlier erasure, and its response is still in their shift. "
    "The next erasure with probes takes it out, and so does `--method retrain`."
)


@dataclass
class Erasure:
    strategy: Averaging
    grid: Grid
    masking: Masking | None = None
    _rows_trained: int = 0
    _rejected: list[dict[str, Any]] = field(default_factory=list)

    @property
    def log(self) -> RoundLog:
        return self.strategy.log

    def from_the_log(self, plan: Plan, responses: Responses, note: str) -> Candidate:
        """With no client's help but the owners'. Its details say whether the log `vouches` for it."""
        sweep, size = self._sweep(plan.ending_with(0), responses), self.log.layout.weights_size
        end, logged = self._run(sweep)[:size], self.log.checkpoint(self.log.rounds).weights[:size]
        if end.norm() > BLOWN_UP * logged.norm():
            raise FedUnlearnError("the correction blew up. Let clients run rounds again, or use secant curvature.")
        assert sweep.guesses
        share = quality.guessed_share(sweep.guesses.total, self.log.checkpoint(0).weights[:size], logged)
        guessed = math.hypot(share, self._earlier().get("guessed", 0.0))  # unchecked doubts add up
        vouches = guessed <= MOST_GUESSED
        details = {"checked": False, "note": note, "guessed": round(guessed, 4), "vouches": vouches}
        return self._candidate(sweep, details, [] if vouches else [DOUBTED])

    def with_clients(self, plan: Plan, responses: Responses | None, escalate: bool) -> Candidate:
        """With probes, unless `responses` stand in for them. If the check fails, it may `escalate` to retraining."""
        sweep = self._sweep(plan, responses)
        try:
            if not finite(self._run(sweep)):
                raise CheckFailed("the corrected weights are not finite.")
            return self._candidate(sweep, self._checked(sweep))
        except CheckFailed as failure:
            self.strategy.folder.store.discard(sweep.staged)
            if plan.is_all_real:
                raise FedUnlearnError(
                    "training diverges without the target, even when every round is run again."
                ) from None
            if not escalate:
                raise FedUnlearnError(f"the correction failed its check: {failure} Raise --effort.") from None
            logger.info("The correction failed its check: %s", failure)
            self._rejected.append({"replayed": sweep.real_rounds, "cause": str(failure)})
        return self.with_clients(plan.all_real(), None, escalate=False)

    def _sweep(self, plan: Plan, responses: Responses | None) -> Sweep:
        reruns = Reruns(self.strategy, self.grid, plan.cohorts, plan.owners, alone=plan.last == 0 and bool(responses))
        return Sweep(self.log, plan, reruns, Guesses(responses, plan.rounds) if responses else None, self.masking)

    def _run(self, sweep: Sweep) -> torch.Tensor:
        try:
            return sweep.run().weights
        finally:
            self._rows_trained += sweep.reruns.rows_trained

    def _checked(self, sweep: Sweep) -> dict[str, Any]:
        """Only what was measured. Where every round was real, there is nothing to doubt."""
        ending, details = sweep.ending, dict[str, Any](checked=sweep.exact or sweep.ending is not None)
        if self._rejected:
            details["note"] = f"The correction failed its check, so {sweep.real_rounds} rounds were run again."
        if sweep.probes.agreements:
            details["agreement"] = round(statistics.fmean(sweep.probes.agreements), 3)
        if not (sweep.exact or sweep.probed_rounds or sweep.real_rounds):
            raise CheckFailed("no client ran any round again.")
        if sweep.exact or ending is None:
            return details
        logged, shares = self.log.cohort(ending.done.number), ending.replies.shares
        now = {client: share.loss for client, share in shares.items()}
        ratio = quality.loss_ratio({c: s.rows for c, s in shares.items()}, now, {c: logged[c].loss for c in shares})
        if ratio is not None and ratio > LOSS_RATIO and not sweep.plan.is_all_real:
            raise CheckFailed(f"the clients' loss rose by a factor of {ratio:.2f}.")
        estimate = self._estimate(sweep, ending)
        return details | {
            name: v for name, v in {"loss_ratio": ratio, "estimated_kl": estimate}.items() if v is not None
        }

    def _estimate(self, sweep: Sweep, ending: Ending) -> float | None:
        """The KL divergence from retraining, in the circumstances that it is calibrated for."""
        probes, shifted = sweep.probes, len(sweep.plan.cohorts) - sweep.real_rounds
        if not sweep.probed_rounds or sweep.noise or probes.momentum or sweep.real_rounds > CALIBRATED_ROUNDS:
            return None
        earlier = {} if sweep.plan.repair else self._earlier()
        if (earlier and "estimated_kl" not in earlier) or (one := self._error_of_a_probe(sweep.plan, ending)) is None:
            return None
        agreement = statistics.fmean(probes.agreements)
        own = quality.estimated_kl(one, shifted, sweep.updates_redone, sweep.real_rounds, agreement)
        return float(f"{own + earlier.get('estimated_kl', 0.0):.2g}")

    def _earlier(self) -> dict[str, Any]:
        """The details of the latest correction that the log still rests on. This one's error adds to its."""
        details = [r.details for r in self.strategy.folder.requests.all() if "from_round" in r.details]
        return details[-1] if details and not self.log.is_exact(self.log.rounds) else {}

    def _error_of_a_probe(self, plan: Plan, ending: Ending) -> float | None:
        """How far one probe's typical error moves the outputs, as a KL divergence on retained rows."""
        log, done, replies = self.log, ending.done, ending.replies
        place = {client: position for position, client in enumerate(log.cohort(done.number))}
        clients = sorted(replies.updates.keys() - plan.gone, key=lambda client: (-replies.shares[client].rows, client))
        if len(clients) < 3 or self.strategy.folder.manifest.wrapped:  # with two, each would learn the other's
            return None
        responses = log.updates(done.number).whole([place[client] for client in clients]).neg_()
        for response, client in zip(responses, clients, strict=True):
            response += replies.updates[client]
        rule, tasks = server_rule(log.settings, log.layout, [share.rows for share in done.cohort.values()]), {}
        for client in clients[:JUDGES]:
            signs = draws.generator(log.settings.seed, "estimate", client).choice([-1.0, 1.0], len(clients))
            error = typical_error(responses, [replies.shares[c].rows for c in clients], torch.from_numpy(signs))
            tasks[client] = Diverge(weights=done.end.weights, other=rule(ending.start, done.updates + error).weights)
        scores = calls.ask(self.strategy.folder, self.grid, tasks, Diverged).usable.values()
        return statistics.fmean(score.kl for score in scores) if scores else None

    def _candidate(self, sweep: Sweep, found: dict[str, Any], limits: list[str] | None = None) -> Candidate:
        plan, limits = sweep.plan, list(limits or ())
        details = {"from_round": plan.rounds.start, "replayed": sweep.real_rounds, "probed": sweep.probed_rounds}
        optional = {"escalated_at": sweep.escalated_at, "absent": sorted(sweep.reruns.away), "noise": sweep.noise}
        limits += [STOOD_IN.format(names(sweep.reruns.away))] if sweep.reruns.away else []
        limits += [f"Epsilon is conditional on {CONDITION}."] if sweep.noise else []
        limits += [OWED.format(sweep.owed_rounds)] if sweep.owed_rounds else []
        work = self._rows_trained / max(1, schedule.work(plan.retraining))
        return Candidate(
            "exact" if sweep.exact else "approximate",
            sweep.staged,
            client_rounds=math.ceil(round(work * len(plan.retraining), 6)),
            client_work=work,
            details=details
            | {name: value for name, value in optional.items() if value}
            | found
            | {"rejected": self._rejected},
            qualifications=limits,
        )
