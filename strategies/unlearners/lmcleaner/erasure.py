"""Attempts at one erasure, each spending more real rounds than the last, until one passes its check."""

import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from flwr.serverapp import Grid

from fedunlearn.compute import finite
from fedunlearn.errors import FedUnlearnError
from fedunlearn.ledger.rounds import Round, RoundLog
from fedunlearn.ledger.store import Staged
from fedunlearn.lmcleaner import quality
from fedunlearn.lmcleaner.propagation import Point
from fedunlearn.lmcleaner.sweep import Sweep
from fedunlearn.messages import DIVERGED
from strategies.averaging import Averaging
from strategies.calls import NoClientAnswered, first_reason
from strategies.unlearners.base import Candidate
from strategies.unlearners.lmcleaner.masking import Masking

logger = logging.getLogger("fedunlearn")

BLOWN_UP = 3.0
"""Leaving data out never makes the weights this many times longer."""
QUORUM = 2 / 3
"""The share of a round's rows that must answer for its replay to stand in for it."""
GROWTH = 3
"""Of the real rounds, from one attempt to the next. Past half of the touched rounds it is cheaper to run them all."""
POOR = "The log suggests a poor result, whose accuracy may be far off. `--method retrain` would replace it."


@dataclass
class Erasure:
    strategy: Averaging
    grid: Grid
    first: int
    """The first round that the target touched."""
    sweep: Sweep | None = None
    """None where the log has already been corrected."""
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
        assert self.sweep
        size, logged = self.log.layout.weights_size, self.log.checkpoint(self.log.rounds).weights
        swept = self._sweep(range(self.first, self.log.rounds + 1), self.log.checkpoint(self.first - 1))
        if swept.weights[:size].norm() > BLOWN_UP * logged[:size].norm():
            raise FedUnlearnError("the correction blew up. Let it replay rounds, or use secant curvature.")
        rewrites = [r.details for r in self.strategy.folder.requests.all() if "from_round" in r.details]
        earlier = rewrites[-1].get("guessed", 0.0) if rewrites else 0.0
        record = quality.from_the_log(self.log, torch.zeros_like(logged) + self.sweep.guessed, earlier)
        note += f" {POOR}" if record["quality"] == "poor" else ""
        return self._candidate({"replayed": 0, "checked": False, "note": note} | record | details)

    def replayed(self, replay: int, probe: bool = False) -> Candidate:
        """With the last `replay` rounds real. With `probe`, only the first and last of them, if those look good."""
        if not any(self.grid.get_node_ids()):
            raise NoClientAnswered("no client is online.")
        for begin, may_skip in self._ladder(replay, probe):
            record: dict[str, Any] = {"replayed": 0}
            if self._attempt(begin, may_skip, record):
                if self._rejected:
                    record["note"] = f"The correction failed its check, so {record['replayed']} rounds were run again."
                return self._candidate(record | {"checked": True})
            self._rejected.append(record)
            logger.info("With %d real rounds the correction failed its check.", record["replayed"])
        raise FedUnlearnError("training diverges without the target, even when every round is run again.")

    def _ladder(self, replay: int, probe: bool) -> Iterator[tuple[int, bool]]:
        """Each attempt's first real round, and whether it may sweep some of those after it."""
        begin, spent = self._begin(replay), 0
        if probe and self.first < begin < self._begin(2):
            yield begin, True
            spent = self._rejected[-1]["replayed"]
        if spent < replay:
            yield begin, False
        while begin > self.first:
            replay *= GROWTH
            begin = self._begin(replay if 2 * replay <= self.log.rounds - self.first else self.log.rounds)
            yield begin, False

    def _begin(self, replay: int) -> int:
        """Where to start so that `replay` rounds have somebody in them, but no further back than helps."""
        retained = self.strategy.folder.standing().retained
        floor = max(self.log.last_exact(self.first - 1) + 1, self.log.oldest)
        peopled = (t for t in range(self.log.rounds, floor, -1) if not retained.isdisjoint(self.log.cohort(t)))
        return next(itertools.islice(peopled, min(replay - 1, self.log.rounds), None), floor)

    def _sweep(self, rounds: range, point: Point) -> Point:
        assert self.sweep
        for number in rounds:
            point = self._keep(self.sweep.round(number, point), exact=False)
        return point

    def _keep(self, done: Round, exact: bool) -> Point:
        self._staged += self.log.stage(done, exact)
        return done.end

    def _attempt(self, begin: int, may_skip: bool, record: dict[str, Any]) -> bool:
        """Sweep up to round `begin` and replay from there, noting what was seen in `record`."""
        self.strategy.folder.store.discard(self._staged)
        self._staged = []
        log, corrected, last = self.log, begin > self.first, self._begin(1)
        exact = not corrected and log.is_exact(begin - 1)
        point = self._start(begin, record)
        number, found, absent, skipped = begin, None, set[str](), False
        while number <= log.rounds:
            if (done := self._real(number, point, record)) is None:
                return False
            absent.update(done.dropped)
            if corrected and done.cohort and (number == last or (may_skip and number == begin)):
                found = quality.check(log, point.weights, done, self.sweep.round(number, point) if self.sweep else None)
            point, number = self._keep(done, exact=exact and not absent), number + 1
            if may_skip and number == begin + 1 and found and found.verdict == "good":
                point, number, found, skipped = self._sweep(range(number, last), point), last, None, True
        record |= {"absent": sorted(absent)} if absent else {}
        if not corrected:  # every touched round was real, so there is no correction to doubt
            return True
        record |= found.record() if found else {}
        return found is not None and found.verdict in (("good",) if skipped else ("good", "fair"))

    def _start(self, begin: int, record: dict[str, Any]) -> Point:
        logged = self.log.checkpoint(begin - 1)
        if not self.sweep or begin <= self.first:
            return logged
        point = self._sweep(range(self.first, begin), self.log.checkpoint(self.first - 1))
        if self.masking:
            point, record["noise"] = self.masking.apply(point, logged.weights, self.log.layout.weights_size)
        return point

    def _real(self, number: int, point: Point, record: dict[str, Any]) -> Round | None:
        """None where the weights are beyond training."""
        if not finite(point.weights):
            return None
        done = self.strategy.run_round(self.grid, number, point)
        self._client_rounds += bool(done.cohort or done.dropped)
        record["replayed"] += bool(done.cohort or done.dropped)
        if any(DIVERGED in reason for reason in done.dropped.values()):
            return None
        logged = self.log.cohort(number)
        answered, missing = (sum(logged[c].rows for c in clients) for clients in (done.cohort, done.dropped))
        if answered < QUORUM * (answered + missing):
            raise NoClientAnswered(f"too few clients answered: {first_reason(done.dropped)}.")
        return done

    def _candidate(self, outcome: dict[str, Any]) -> Candidate:
        details = self.notes | {"from_round": self.first} | outcome | {"rejected": self._rejected}
        exact = all(item.artefact.notes["exact"] for item in self._staged if item.artefact.kind == "checkpoint")
        return Candidate(
            "exact" if exact else "approximate", self._staged, client_rounds=self._client_rounds, details=details
        )
