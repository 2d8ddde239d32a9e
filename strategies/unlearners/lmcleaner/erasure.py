"""Attempts at one erasure, each spending more real rounds than the last, until one passes its check."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from flwr.serverapp import Grid

from fedunlearn.compute import finite
from fedunlearn.errors import FedUnlearnError
from fedunlearn.ledger.rounds import Round, RoundLog
from fedunlearn.ledger.store import Staged
from fedunlearn.lmcleaner.check import check
from fedunlearn.lmcleaner.propagation import Point
from fedunlearn.lmcleaner.sweep import Sweep
from fedunlearn.messages import DIVERGED
from strategies.averaging import Averaging
from strategies.calls import NoClientAnswered, first_reason
from strategies.unlearners.base import Candidate
from strategies.unlearners.lmcleaner.masking import Masking

logger = logging.getLogger("fedunlearn")

BLOWN_UP = 3.0
"""Leaving data out never makes the weights this many times longer. It is all that the log alone can check."""
QUORUM = 2 / 3
"""The share of a round's rows that must answer for its replay to stand in for it."""


@dataclass
class Erasure:
    strategy: Averaging
    grid: Grid
    first: int
    """The first round that the target touched."""
    sweep: Sweep | None = None
    strengths: Sequence[float] = (1.0,)
    """Of the curvature, in the order to try them. The last is the best guess."""
    masking: Masking | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    _client_rounds: int = 0
    _rejected: list[dict[str, Any]] = field(default_factory=list)
    _staged: list[Staged] = field(default_factory=list)

    @property
    def log(self) -> RoundLog:
        return self.strategy.log

    def swept(self, note: str, **details: object) -> Candidate:
        """From the log alone."""
        size = self.log.layout.weights_size
        swept, logged = self._sweep_until(self.log.rounds + 1, self.strengths[-1]), self.log.checkpoint(self.log.rounds)
        if swept.weights[:size].norm() > BLOWN_UP * logged.weights[:size].norm():
            raise FedUnlearnError("the correction blew up. Let it replay rounds, or use secant curvature.")
        return self._candidate(
            {"strength": self.strengths[-1], "replayed": 0, "checked": False, "note": note} | details
        )

    def replayed(self, replay: int) -> Candidate:
        if not any(self.grid.get_node_ids()):
            raise NoClientAnswered("no client is online.")
        for strength, rounds in self._ladder(replay):
            begin = self._begin(rounds)
            record = {"strength": strength, "replayed": self.log.rounds - begin + 1}
            if self._attempt(strength, begin, record):
                return self._candidate(record | {"checked": True})
            self._rejected.append(record)
            if begin <= self.first:
                break
            logger.info("With %d rounds replayed the correction failed its check. Escalating.", rounds)
        raise FedUnlearnError("training diverges without the target, even when every round is run again.")

    def _ladder(self, replay: int) -> Iterator[tuple[float, int]]:
        if self._begin(replay) > self.first:
            yield from ((strength, replay) for strength in self.strengths[:-1])
        for power in itertools.count():
            yield self.strengths[-1], replay * 4**power

    def _begin(self, replay: int) -> int:
        """Where to start so that `replay` rounds have somebody in them, but no further back than helps."""
        retained = self.strategy.folder.standing().retained
        floor = max(self.log.last_exact(self.first - 1) + 1, self.log.oldest)
        peopled = (t for t in range(self.log.rounds, floor, -1) if not retained.isdisjoint(self.log.cohort(t)))
        return next(itertools.islice(peopled, min(replay - 1, self.log.rounds), None), floor)

    def _sweep_until(self, begin: int, strength: float) -> Point:
        self.strategy.folder.store.discard(self._staged)
        self._staged, point = [], self.log.checkpoint(begin - 1)
        for done in self.sweep.rewrite(range(self.first, begin), strength) if self.sweep else ():
            self._staged += self.log.stage(done, exact=False)
            point = done.end
        return point

    def _attempt(self, strength: float, begin: int, record: dict[str, Any]) -> bool:
        """Sweep up to round `begin` and replay from there, noting what was seen in `record`."""
        log, corrected = self.log, begin > self.first
        point, exact = self._sweep_until(begin, strength), not corrected and log.is_exact(begin - 1)
        if self.masking and corrected:
            point, record["noise"] = self.masking.apply(
                point, log.checkpoint(begin - 1).weights, log.layout.weights_size
            )
        verdict, absent = None, set[str]()
        for number in range(begin, log.rounds + 1):
            if not finite(point.weights):
                return False
            done = self.strategy.run_round(self.grid, number, point)
            if any(DIVERGED in reason for reason in done.dropped.values()):
                self._client_rounds += 1
                return False
            self._require_quorum(done)
            self._client_rounds += bool(done.cohort)
            absent.update(done.dropped)
            verdict = check(log, point.weights, done) if done.cohort else verdict
            self._staged += log.stage(done, exact=exact and not absent)
            point = done.end
        record |= (dataclasses.asdict(verdict) if verdict else {}) | ({"absent": sorted(absent)} if absent else {})
        # Where every touched round was real, there is no correction to doubt.
        return not corrected or bool(verdict and verdict.passed(strict=strength < 1))

    def _require_quorum(self, done: Round) -> None:
        logged = self.log.cohort(done.number)
        answered, missing = (sum(logged[c].rows for c in clients) for clients in (done.cohort, done.dropped))
        if answered < QUORUM * (answered + missing):
            raise NoClientAnswered(f"too few clients answered: {first_reason(done.dropped)}.")

    def _candidate(self, outcome: dict[str, Any]) -> Candidate:
        details = self.notes | {"from_round": self.first} | outcome | {"rejected": self._rejected}
        exact = all(item.artefact.notes["exact"] for item in self._staged if item.artefact.kind == "checkpoint")
        return Candidate(
            "exact" if exact else "approximate", self._staged, client_rounds=self._client_rounds, details=details
        )
