"""The sweep: the round log rewritten as it would have been without the target, one round at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from fedunlearn.core.trajectory import TrainState
from fedunlearn.methods.lmcleaner.guessing import Guesses
from fedunlearn.methods.lmcleaner.probes import Probes
from fedunlearn.methods.lmcleaner.quality import has_slowed
from fedunlearn.methods.lmcleaner.schedule import Schedule
from fedunlearn.storage.rounds import Round, Shifted
from fedunlearn.storage.store import Staged
from fedunlearn.strategies.averaging import Averaging
from fedunlearn.strategies.backend import Backend
from fedunlearn.strategies.unlearners.lmcleaner.history import Noise
from fedunlearn.strategies.unlearners.lmcleaner.plan import SweepPlan
from fedunlearn.strategies.unlearners.lmcleaner.rerunning import Replies, Reruns
from fedunlearn.strategies.unlearners.lmcleaner.rewriting import Rewriter
from fedunlearn.system.background import Background


@dataclass(frozen=True)
class Ending:
    """The last round that clients ran again."""

    start: TrainState
    done: Round
    replies: Replies


@dataclass
class Sweep:
    """One pass over the log, which never reads the target's updates. Any `guesses` take the place of probes."""

    strategy: Averaging
    backend: Backend
    plan: SweepPlan
    reruns: Reruns
    guesses: Guesses | None = None
    add_noise: Callable[[TrainState, Tensor, int], tuple[TrainState, Noise]] | None = None
    staged: list[Staged] = field(default_factory=list)
    real_rounds: int = 0
    shifted_rounds: int = 0
    """Rounds in which a logged update stood in for a real one."""
    probed_rounds: int = 0
    updates_redone: int = 0
    """How many updates clients computed again in the rounds that are not real."""
    escalated_at: int | None = None
    """The round from which it took all the work that the default allows."""
    owed_rounds: int = 0
    """Rounds whose shift still holds the target's data."""
    noise: Noise | None = None
    ending: Ending | None = None

    def __post_init__(self) -> None:
        plan, self.log = self.plan, self.strategy.log
        self._rewriter = Rewriter(self.strategy, self.backend)
        self.probes = Probes(self.log.layout.weights_size, self.strategy.has_momentum)
        self._stale = {number for number in plan.rounds if self._has_erased_data(self.log.shifted(number), number)}
        self._forced = set(plan.rounds) if plan.repair else self._stale
        forced = self._forced if self.guesses is None else set()
        self._schedule = Schedule(plan.cohorts, plan.budget, plan.owners, forced, plan.last)
        self.exact = self.log.is_exact(plan.rounds.start - 1)
        if plan.budget.calm < plan.budget.most and self.guesses is None and not self._damps_errors():
            self.probes.calm, self.escalated_at = False, plan.rounds.start

    def _damps_errors(self) -> bool:
        """Say whether later rounds wear down the error of one that has no probe."""
        first, last, size = self.plan.rounds.start - 1, self.plan.rounds[-1], self.probes.size
        marks = (self.log.checkpoint(number).weights[:size] for number in (first, (first + last) // 2, last))
        return not self.probes.momentum and has_slowed(*marks)

    def run(self) -> TrainState:
        self.strategy.rewind()
        state, writer = self.log.checkpoint(self.plan.rounds.start - 1), Background()
        try:
            for number in self.plan.rounds:  # a round is written while the next is corrected
                done = self._round(number, state)
                writer.submit(self._keep, done, self.exact)
                state = done.end
                del done
        finally:
            writer.wait()
        return state

    def _keep(self, done: Round, exact: bool) -> None:
        self.staged += self.log.stage(done, exact)

    def _round(self, number: int, start: TrainState) -> Round:
        rows, replies, calm = self.plan.cohorts.get(number, {}), Replies(), self.probes.calm
        self._schedule.spent = self.reruns.rows_trained
        real = bool(rows) and self._schedule.is_real(number, calm)
        if real and self.add_noise and not self.exact and not self.noise:
            logged = self.log.checkpoint(number - 1).weights
            start, self.noise = self.add_noise(start, logged, self.log.layout.weights_size)
        v = start.weights - self.log.checkpoint(number - 1).weights
        if real:
            self.reruns.ask(number, start, [client for client in rows if client not in self.reruns.away], replies, real)
            probers = [client for client in replies.updates if client not in self.plan.owners_in(number)]
        else:
            probers = self._probe(number, start, v, replies) if rows else []
        if rows and rows.keys() <= replies.updates.keys() | replies.emptied:
            done = Round(
                number, dict(sorted(replies.cohort.items())), v[None][:0], start, conditions=replies.conditions
            )
            done = self._rewriter.replied(done, replies)
            self.real_rounds += 1
        else:
            done = self._shifted(number, start, v, replies, probers, real)
            self.updates_redone += len(replies.updates)
        done = self.strategy.aggregate(start, done)
        if (probers or (real and replies.updates)) and number == max(self.plan.cohorts):
            self.ending = Ending(start, done, replies)
        else:
            for written in replies.written:
                self.log.discard(written)
        if calm and not self.probes.calm and self.plan.budget.calm < self.plan.budget.most:
            self.escalated_at = number
        return done

    def _probe(self, number: int, start: TrainState, v: Tensor, replies: Replies) -> list[str]:
        """Ask those whose turn it is, and others in place of any that fail. Owners run the round too."""
        rows, schedule, calm = self.plan.cohorts[number], self._schedule, self.probes.calm
        apart = self.log.shifted(number).apart if number in self._stale and self.guesses is None else frozenset()
        themselves = self.plan.owners_in(number) | apart
        own = [client for client in rows if client in themselves and client not in self.reruns.away]
        free = rows.keys() - themselves - self.reruns.away.keys()
        needed = number in self._forced or (number <= self.plan.horizon and bool(v.any()))
        count = schedule.probes(number, calm, self.probed_rounds) if needed and self.guesses is None else 0
        asked, probers = schedule.choose(number, count, free, calm) if count else [], list[str]()
        while asked or own:
            self.reruns.ask(number, start, [*own, *asked], replies)
            probers += [client for client in asked if client in replies.updates]
            failed, own, free = sum(client not in replies.updates for client in asked), [], free.difference(asked)
            schedule.spent = self.reruns.rows_trained
            asked = schedule.next_in_turn(number, failed, free, calm) if failed else []
        return probers

    def _shifted(
        self, number: int, start: TrainState, v: Tensor, replies: Replies, probers: list[str], real: bool
    ) -> Round:
        """Shift a round's logged updates, the probers' too, so that a later probe can cancel it if one is forgotten."""
        logged, before = self.log.cohort(number), self.log.shifted(number)
        own = [client for client in replies.updates if client not in probers]
        dropped = self.plan.gone_in(number).union(replies.emptied, own)
        kept = [client for client in logged if client not in dropped]
        cohort, stored, shift = {client: logged[client] for client in kept}, self.log.updates(number), None
        whole, sources = bool(probers) and (real or number in self._forced), frozenset(probers)
        if probers:
            weights = [float(logged[c].rows) for c in probers] if real else self._schedule.weights(number, probers)
            pairs = ((replies.updates[client](), stored.one(client)) for client in probers)
            shift = self.probes.measure(pairs, self._rewriter.mean(number, stored, cohort), weights, whole)
            if number not in self._forced:  # that shift cancels data that must not come back in a prediction
                self.probes.remember(v, shift, sources | before.probers)
            self.probed_rounds += 1
        elif kept and number <= self.plan.horizon:
            shift, sources = (self.guesses.shift(number, v), sources) if self.guesses else self.probes.predict(v)
        cohort |= {client: replies.cohort[client] for client in own}
        apart = before.apart.intersection(kept)
        if not kept or (whole and not apart):
            before = Shifted()
        owed = self._has_erased_data(before, number)
        shifted = Shifted((before.probers - before.probed_by(self.plan.gone, number)) | sources, apart.union(own), owed)
        self.shifted_rounds += bool(kept)
        self.exact, self.owed_rounds = self.exact and not kept, self.owed_rounds + owed
        done = Round(number, cohort, v[None][:0], start, conditions=replies.conditions, shifted=shifted)
        return self._rewriter.shifted(done, stored, shift, replies, own)

    def _has_erased_data(self, shifted: Shifted, number: int) -> bool:
        return shifted.owed or bool(shifted.probed_by(self.plan.gone, number))
