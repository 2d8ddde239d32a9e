"""`lmcleaner`: sweep the log, run the last rounds again for real, and escalate until they bear the result out."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from flwr.serverapp import Grid

from fedunlearn.compute import finite
from fedunlearn.errors import FedUnlearnError
from fedunlearn.ledger.folder import RunFolder
from fedunlearn.ledger.request import Request
from fedunlearn.ledger.rounds import Round, RoundLog
from fedunlearn.ledger.store import Staged
from fedunlearn.lmcleaner.check import check
from fedunlearn.lmcleaner.sweep import ENOUGH_PAIRS, Sweep
from fedunlearn.messages import DIVERGED
from strategies.averaging import Averaging
from strategies.calls import NoClientAnswered, first_reason
from strategies.unlearners.base import Candidate, Unlearner

logger = logging.getLogger("fedunlearn")

REPLAY = 2
WEAK = 0.2
"""Too much contraction puts forgotten data back where training never looks again. Too little does damage that
real rounds repair, or that the check sees. So where real rounds follow, start well below the fitted `c`."""
QUORUM = 2 / 3
"""The share of a round's rows that must answer for its replay to stand in for it."""


class LMCleaner(Unlearner[Averaging]):
    name = "lmcleaner"
    options = ("replay", "hold", "epsilon", "delta")
    strategy = Averaging
    promise = "approximate"

    def refusal(self, folder: RunFolder, request: Request) -> str | None:
        if not request.target.clients:
            return "it forgets clients, or rows of a client."
        log = RoundLog(folder)
        first = min(log.rounds_of(request.target.clients or ()), default=None)
        if first and first < log.oldest:
            return (
                f"it took part from round {first}, and log.window keeps only rounds {log.oldest} to {log.rounds}. "
                "Use --method retrain."
            )
        if first and request.replay == 0 and not _can_sweep(_sweep(folder, log, request), first):
            return "no retained client has two logged rounds to learn curvature from. Leave out --replay 0."
        return None

    def unlearn(self, strategy: Averaging, grid: Grid, request: Request) -> Candidate:
        log = strategy.log
        if request.action == "follow-up":  # the log is already corrected; the real rounds are what is owed
            if log.is_exact(log.rounds):
                return Candidate("exact", details={"note": "The run has been retrained since."})
            return Erasure(strategy, grid, None, max(request.details["from_round"], log.oldest)).replayed(REPLAY)
        first = min(log.rounds_of(request.target.clients or ()), default=None)
        if first is None:
            return Candidate("exact", details={"note": "No logged round had the target in it."})
        sweep = _sweep(strategy.folder, log, request)
        erasure = Erasure(strategy, grid, sweep, first)
        if request.replay == 0:
            return erasure.swept("Nothing was replayed or checked, as asked.")
        too_few = len(sweep.pairs(range(first, log.rounds + 1))) < ENOUGH_PAIRS
        try:
            return erasure.replayed(log.rounds - first + 1 if too_few else request.replay or REPLAY)
        except NoClientAnswered as error:
            if not _can_sweep(sweep, first):
                raise FedUnlearnError(f"the log is too short to correct without clients, and {error}") from None
            return erasure.swept(f"Nothing was replayed or checked: {error}", follow_up="owed")


@dataclass
class Erasure:
    strategy: Averaging
    grid: Grid
    sweep: Sweep | None
    first: int
    """The first round that the target touched."""
    client_rounds: int = 0
    attempts: list[dict[str, Any]] = field(default_factory=list)

    @property
    def log(self) -> RoundLog:
        return self.strategy.log

    def swept(self, note: str, **details: object) -> Candidate:
        assert self.sweep
        rounds = self.sweep.rewrite(range(self.first, self.log.rounds + 1), strength=1.0)
        staged = [item for done in rounds for item in self.log.stage(done, exact=False)]
        details |= self._details(strength=1.0, replayed=0, checked=False, note=note)
        return Candidate("approximate", staged, client_rounds=self.client_rounds, details=details)

    def replayed(self, replay: int) -> Candidate:
        for strength, rounds in self._ladder(replay):
            begin = self._begin(rounds)
            if candidate := self._attempt(strength, begin):
                return candidate
            if begin <= self.first:
                break
            logger.info("With %d rounds replayed the correction failed its check. Escalating.", rounds)
            self.strategy.folder.store.sweep()
        raise FedUnlearnError("training diverges without the target, even when every round is run again.")

    def _ladder(self, replay: int) -> Iterator[tuple[float, int]]:
        if self.sweep and self._begin(replay) > self.first:
            yield WEAK, replay
        for power in itertools.count():
            yield 1.0, replay * 4**power

    def _begin(self, replay: int) -> int:
        """Where to start so that `replay` rounds have somebody in them, but no further back than helps."""
        eligible = self.strategy.folder.standing().eligible
        floor = max(self.log.last_exact(self.first - 1) + 1, self.log.oldest)
        peopled = (t for t in range(self.log.rounds, floor, -1) if not eligible.isdisjoint(self.log.cohort(t)))
        return next(itertools.islice(peopled, min(replay - 1, self.log.rounds), None), floor)

    def _attempt(self, strength: float, begin: int) -> Candidate | None:
        if not any(self.grid.get_node_ids()):
            raise NoClientAnswered("no client is online.")
        log, verdict = self.log, None
        attempt: dict[str, Any] = {"strength": strength, "replayed": log.rounds - begin + 1}
        self.attempts.append(attempt)
        point, exact = log.checkpoint(begin - 1), begin <= self.first and log.is_exact(begin - 1)
        staged: list[Staged] = []
        absent: set[str] = set()
        for done in self.sweep.rewrite(range(self.first, begin), strength) if self.sweep else ():
            staged += log.stage(done, exact=False)
            point = done.end
        for number in range(begin, log.rounds + 1):
            if not finite(point.weights):
                return None
            done = self.strategy.run_round(self.grid, number, point)
            if any(DIVERGED in reason for reason in done.dropped.values()):
                self.client_rounds += 1
                return None
            self._require_quorum(done)
            self.client_rounds += bool(done.cohort)
            absent.update(done.dropped)
            verdict = check(log, point.weights, done) if done.cohort else verdict
            staged += log.stage(done, exact=exact and not absent)
            point = done.end
        attempt |= dataclasses.asdict(verdict) if verdict else {}
        if begin > self.first and not (verdict and verdict.passed):
            return None  # where every touched round was real, there is no correction to doubt
        details = self._details(**attempt, checked=True, absent=sorted(absent))
        return Candidate(
            "exact" if exact and not absent else "approximate",
            staged,
            client_rounds=self.client_rounds,
            details=details,
        )

    def _require_quorum(self, done: Round) -> None:
        logged = self.log.cohort(done.number)
        answered, missing = (sum(logged[c].rows for c in clients) for clients in (done.cohort, done.dropped))
        if answered < QUORUM * (answered + missing):
            self.attempts.pop()
            raise NoClientAnswered(f"too few clients answered: {first_reason(done.dropped)}.")

    def _details(self, **outcome: object) -> dict[str, Any]:
        rejected = self.attempts[:-1] if outcome["checked"] else self.attempts
        return {"curvature": "secant", "from_round": self.first, **outcome, "rejected": rejected}


def _sweep(folder: RunFolder, log: RoundLog, request: Request) -> Sweep:
    gone = set(request.target.whole_clients)
    return Sweep(log, gone, barred=gone | (set(folder.manifest.clients) - folder.standing().eligible))


def _can_sweep(sweep: Sweep, first: int) -> bool:
    """One round needs no curvature."""
    return first == sweep.log.rounds or bool(sweep.pairs(range(first, sweep.log.rounds + 1)))
