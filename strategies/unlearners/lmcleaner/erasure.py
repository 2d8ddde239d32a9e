"""Attempts at one erasure, each spending more real rounds than the last, until one passes its check."""

import itertools
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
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
from fedunlearn.rules import server_rule, weighted_mean
from strategies.averaging import Averaging
from strategies.calls import ClientsOffline, NoClientAnswered, first_reason, online
from strategies.qualifications import names
from strategies.unlearners.base import Candidate
from strategies.unlearners.lmcleaner.masking import CONDITION, Masking

logger = logging.getLogger("fedunlearn")

BLOWN_UP = 3.0
"""Leaving data out never makes the weights this many times longer."""
QUORUM = 2 / 3
"""The share of a round's rows that must answer for its replay to stand in for it."""
FEWEST_REAL = 2
GROWTH = 3
"""Of the real rounds, from one attempt to the next. Past half of the touched rounds it is cheaper to run them all."""
STOOD_IN = "No answer came from {} when rounds were run again, so logged updates stood in."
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
        size, logged = self.log.layout.weights_size, self.log.checkpoint(self.log.rounds).weights
        swept = self._start(self.log.rounds + 1, real_rounds=0)
        if swept.weights[:size].norm() > BLOWN_UP * logged[:size].norm():
            raise FedUnlearnError("the correction blew up. Let it replay rounds, or use secant curvature.")
        rewrites = [r.details for r in self.strategy.folder.requests.all() if "from_round" in r.details]
        record = quality.from_the_log(self._guessed(), earlier=rewrites[-1].get("guessed", 0.0) if rewrites else 0.0)
        note += f" {POOR}" if record["quality"] == "poor" else ""
        return self._candidate({"replayed": 0, "checked": False, "note": note} | record | details)

    def replayed(self, replay: int, probe: bool = False) -> Candidate:
        """With the last `replay` rounds real. With `probe`, the first and the last of them alone are tried first."""
        if not any(self.grid.get_node_ids()):
            raise ClientsOffline("no client is online.")
        if probe and replay > FEWEST_REAL and self._begin(replay) > self.first:
            if record := self._attempt(self._begin(replay), easy=True):
                return self._candidate(record)
            replay = max(FEWEST_REAL, replay - self._client_rounds)
        for failures, begin in enumerate(self._ladder(replay)):
            if record := self._attempt(begin, easy=False):
                note = f"The correction failed its check, so {record['replayed']} rounds were run again."
                return self._candidate(record | ({"note": note} if failures else {}))
            logger.info("The correction failed its check.")
        raise FedUnlearnError("training diverges without the target, even when every round is run again.")

    def _ladder(self, replay: int) -> Iterator[int]:
        """Each attempt's first real round."""
        yield (begin := self._begin(replay))
        while begin > self.first:
            replay *= GROWTH
            yield (begin := self._begin(replay if 2 * replay < self.log.rounds - self.first else self.log.rounds))

    def _begin(self, replay: int) -> int:
        """Where to start so that `replay` rounds have somebody in them, but no further back than helps."""
        retained = self.strategy.folder.standing().retained
        floor = max(self.log.last_exact(self.first - 1) + 1, self.log.oldest)
        peopled = (t for t in range(self.log.rounds, floor, -1) if not retained.isdisjoint(self.log.cohort(t)))
        return next(itertools.islice(peopled, min(replay - 1, self.log.rounds), None), floor)

    def _sweep(self, rounds: range, point: Point) -> Point:
        assert self.sweep
        with ThreadPoolExecutor(1, "round log") as writer:  # a round is written while the next is corrected
            written = None
            for number in rounds:
                done = self.sweep.round(number, point)
                if written:
                    written.result()
                written, point = writer.submit(self._keep, done, exact=False), done.end
                del done
            if written:
                written.result()
        return point

    def _keep(self, done: Round, exact: bool) -> Point:
        self._staged += self.log.stage(done, exact)
        return done.end

    def _attempt(self, begin: int, easy: bool) -> dict[str, Any] | None:
        """Sweep up to round `begin` and replay from there. Returns what was seen, unless it failed."""
        record: dict[str, Any] = {"replayed": 0}
        point = self._start(begin, real_rounds=FEWEST_REAL if easy else self.log.rounds - begin + 1)
        if self.masking and begin > self.first:
            logged, size = self.log.checkpoint(begin - 1).weights, self.log.layout.weights_size
            point, record["noise"] = self.masking.apply(point, logged, size)
        coasting = bool(self.sweep and self.sweep.responses.coasting)
        if easy and (coasting or self._guessed() > quality.EASY_GUESSED):
            return None
        if self._replay(begin, point, easy, record):
            return record | {"checked": True} | ({"quality": "fair"} if coasting and "quality" in record else {})
        self._rejected.append(record)
        return None

    def _start(self, begin: int, real_rounds: int) -> Point:
        """The corrected start of round `begin`, with any earlier attempt dropped."""
        self.strategy.folder.store.discard(self._staged)
        self._staged = []
        if not self.sweep or begin <= self.first:
            return self.log.checkpoint(begin - 1)
        self.sweep = replace(self.sweep, real_rounds=real_rounds)
        return self._sweep(range(self.first, begin), self.log.checkpoint(self.first - 1))

    def _replay(self, begin: int, point: Point, easy: bool, record: dict[str, Any]) -> bool:
        """An easy attempt sweeps all between its first and last rounds, and both of those must be good."""
        log, corrected, last = self.log, begin > self.first, self._begin(1)
        exact, absent, number = not corrected and log.is_exact(begin - 1), set[str](), begin
        while number <= log.rounds:
            if (done := self._real(number, point, record)) is None:
                return False
            absent.update(done.dropped)
            real, done = done, self._with_logged_updates(done, point)
            if corrected and real.cohort and (easy or number == last):
                real = replace(real, end=done.end)
                found = quality.check(log, point.weights, real, self.sweep.round(number, point) if self.sweep else None)
                record |= found.record()
                if found.verdict not in (("good",) if easy else ("good", "fair")):
                    return False
            point, number = self._keep(done, exact=exact and not absent), number + 1
            if easy and number < last:
                point, number = self._sweep(range(number, last), point), last
        record |= {"absent": sorted(absent)} if absent else {}
        return not corrected or "quality" in record  # where every touched round was real, there is nothing to doubt

    def _guessed(self) -> float:
        assert self.sweep
        return quality.guessed_share(self.log, self.sweep.guessed)

    def _real(self, number: int, point: Point, record: dict[str, Any]) -> Round | None:
        """None where the weights are beyond training."""
        if not finite(point.weights):
            return None
        done = self.strategy.run_round(self.grid, number, point)
        diverged, logged = any(DIVERGED in reason for reason in done.dropped.values()), self.log.cohort(number)
        answered, missing = (sum(logged[c].rows for c in clients) for clients in (done.cohort, done.dropped))
        if not diverged and answered < QUORUM * (answered + missing):
            away = sum(logged[c].rows for c in set(done.dropped).difference(online(self.grid, done.dropped)))
            kind = ClientsOffline if away > (1 - QUORUM) * (answered + missing) else NoClientAnswered
            raise kind(f"too few clients answered: {first_reason(done.dropped)}.")
        if not diverged and (
            owner := {c: why for c, why in done.dropped.items() if self.sweep and c in self.sweep.gone}
        ):
            raise NoClientAnswered(f"its logged updates hold those rows, so this needs {first_reason(owner)}.")
        self._client_rounds += bool(answered + missing)
        record["replayed"] += bool(answered + missing)
        return None if diverged else done

    def _with_logged_updates(self, real: Round, start: Point) -> Round:
        """A client that is away keeps its place: its logged update stands in, moved as far as the others' moved."""
        if not real.dropped:
            return real
        log, logged = self.log, self.log.cohort(real.number)
        place, stored = {client: position for position, client in enumerate(logged)}, log.updates(real.number)
        rows = [share.rows for share in real.cohort.values()]
        shift = weighted_mean(real.updates - stored.whole([place[client] for client in real.cohort]), rows)
        updates = dict(zip(real.cohort, real.updates, strict=True))
        updates |= zip(real.dropped, stored.whole([place[client] for client in real.dropped]) + shift, strict=True)
        cohort = {client: real.cohort.get(client, logged[client]) for client in sorted(updates)}
        stacked = torch.stack([updates[client] for client in cohort])
        end = server_rule(log.settings, log.layout, [share.rows for share in cohort.values()])(start, stacked)
        return replace(real, cohort=cohort, updates=stacked, end=end)

    def _candidate(self, outcome: dict[str, Any]) -> Candidate:
        details = self.notes | {"from_round": self.first} | outcome | {"rejected": self._rejected}
        exact = all(item.artefact.notes["exact"] for item in self._staged if item.artefact.kind == "checkpoint")
        limits = [STOOD_IN.format(names(outcome["absent"]))] if "absent" in outcome else []
        limits += [f"Epsilon is conditional on {CONDITION}."] if "noise" in details else []
        return Candidate(
            "exact" if exact else "approximate",
            self._staged,
            client_rounds=self._client_rounds,
            details=details,
            qualifications=limits,
        )
