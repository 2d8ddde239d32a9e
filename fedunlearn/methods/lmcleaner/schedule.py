"""Scheduling which clients run which logged rounds again, within a budget of work, counted in rows trained on."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass

from fedunlearn.methods.lmcleaner import constants as c

Cohorts = Mapping[int, Mapping[str, int]]
"""For each round that has retained clients, in order, the rows of each."""


Owners = Mapping[str, range]
"""The clients that stay but lose rows, each with the rounds whose updates hold those rows."""


@dataclass(frozen=True)
class WorkBudget:
    most: float
    calm: float
    """What is spent for as long as the probes agree."""


def work(cohorts: Cohorts) -> int:
    return sum(sum(rows.values()) for rows in cohorts.values())


def probe_cost(rows: Mapping[str, int]) -> float:
    """Compute the mean cost of a probe, where turns go in proportion to rows.

    >>> probe_cost({"a": 30, "b": 10})
    25.0
    """
    return sum(count**2 for count in rows.values()) / max(1, sum(rows.values()))


def owed(number: int, rows: Mapping[str, int], owners: Owners) -> int:
    """Count the rows of the owners that must run a round again."""
    return sum(rows.get(client, 0) for client, rounds in owners.items() if number in rounds)


def default_effort(cohorts: Cohorts, limit: float) -> float:
    """Give the most that a request spends by default, as a share of retraining's work."""
    return min(limit, c.MAX_CLIENTS_A_ROUND * len(cohorts) / max(1, sum(map(len, cohorts.values()))))


def default_budget(cohorts: Cohorts, owners: Owners, retraining: int, limit: float) -> WorkBudget:
    """Choose the budget of a request that sets none, where retraining costs `retraining`.

    `owners` run their rounds again, as their updates hold the rows that go.
    """
    whole, size = work(cohorts), sum(map(len, cohorts.values())) / max(1, len(cohorts))
    own = sum(owed(number, rows, owners) for number, rows in cohorts.items())
    if len(cohorts) <= c.LAST_ROUNDS:
        most = calm = float(whole)
    elif size < c.FEW_CLIENTS:
        most = calm = min(whole, own + sum(map(probe_cost, cohorts.values())) + c.LAST_ROUNDS * whole / len(cohorts))
    else:
        others = min(c.CALM_EFFORT, c.MAX_CLIENTS_A_ROUND / size) * whole
        calm = min(whole, own + max(others / 2, min(others, limit * whole - own)))
        most = max(calm, default_effort(cohorts, limit) * whole)
    return WorkBudget(math.inf, math.inf) if most >= c.NEARLY_RETRAINING * retraining else WorkBudget(most, calm)


class Schedule:
    """Spreads the work that is left evenly over the rounds that are left, less what the last rounds will take."""

    def __init__(
        self,
        cohorts: Cohorts,
        budget: WorkBudget,
        owners: Owners,
        forced: Set[int] = frozenset(),
        last: int | None = None,
    ) -> None:
        """Plan the work. Rounds in `forced` are probed first, and `last` fixes how many at the end are real."""
        self._cohorts, self._budget, self._owners, self._forced, self._last = cohorts, budget, owners, forced, last
        self._rounds, self._place = list(cohorts), {number: place for place, number in enumerate(cohorts)}
        self._whole = _suffix_sums(sum(rows.values()) for rows in cohorts.values())
        self._owed = _suffix_sums(owed(number, rows, owners) for number, rows in cohorts.items())
        costs = {number: probe_cost(self._others(number)) for number in cohorts}
        self._probes = _suffix_sums(cost * (number not in forced) for number, cost in costs.items())
        self._forced_probes = _suffix_sums(cost * (number in forced) for number, cost in costs.items())
        self._turns: dict[str, float] = defaultdict(float)
        self._credit, self.spent = 0.5, 0

    def is_real(self, number: int, calm: bool) -> bool:
        """Say whether everyone runs this round again."""
        place = self._place[number]
        if self._last is not None:
            return place >= len(self._rounds) - self._last
        left = self._allowed(calm) - self.spent
        return self._whole[place] <= left or (
            place >= self._ending(calm) and self._whole[place] <= self._budget.most - self.spent
        )

    def probes(self, number: int, calm: bool, probed: int) -> int:
        """Decide how many clients probe a round that is not real, after `probed` rounds. Call it once for each."""
        place, end, forced = self._place[number], self._ending(calm), number in self._forced
        cost = probe_cost(self._others(number))
        if not cost or math.isinf(self._budget.most):
            return int(bool(cost))
        if number == self._rounds[-1]:  # too large to be real, so all that is left goes to a sample of it
            return max(1, int(self._spare(number, calm) / cost))
        spare = self._spare(number, calm) - (self._forced_probes[place] - self._forced_probes[max(place, end)])
        self._credit += max(0.0, spare) / max(cost, self._probes[place] - self._probes[max(place, end)]) * (not forced)
        count = 0 if forced else int(self._credit)
        self._credit -= count
        testing = probed < c.HISTORY and self._budget.calm < self._budget.most  # to learn early whether it is calm
        return max(count, forced or testing)

    def choose(self, number: int, count: int, among: Collection[str], calm: bool) -> list[str]:
        """Choose a round's probers. Turns go in proportion to rows, which makes the probes' mean the cohort's."""
        rows = self._others(number)
        total = sum(rows.values())
        for client, own in rows.items():
            self._turns[client] += min(1.0, count * own / total)
        return self.next_in_turn(number, count, among, calm)

    def next_in_turn(self, number: int, count: int, among: Collection[str], calm: bool) -> list[str]:
        """Choose the next probers, as for clients that did not answer. One that costs too much keeps its turn."""
        rows, chosen = self._others(number), list[str]()
        forced = number in self._forced  # then anyone that it can pay for will do
        spare = self._spare(number, calm and not forced)
        in_turn = sorted((client for client in rows if client in among), key=lambda client: -self._turns[client])
        for client in in_turn if forced else in_turn[:count]:
            if rows[client] <= spare and len(chosen) < count:
                chosen.append(client)
                spare, self._turns[client] = spare - rows[client], self._turns[client] - 1
        return chosen

    def weights(self, number: int, clients: Sequence[str]) -> list[float]:
        """Weigh each prober in the mean response: equally, but for one so large that it has a turn in every round."""
        rows = self._others(number)
        return [max(rows[client] / sum(rows.values()), 1 / len(clients)) for client in clients]

    def _others(self, number: int) -> Mapping[str, int]:
        rows, owners = self._cohorts[number], self._owners
        return {client: own for client, own in rows.items() if number not in owners.get(client, ())} if owners else rows

    def _allowed(self, calm: bool) -> float:
        return self._budget.calm if calm else self._budget.most

    def _ending(self, calm: bool) -> int:
        """Find the place of the first of the last rounds, which are real; one past the end where none is."""
        count, free = len(self._rounds), self._allowed(calm) - self._owed[0]
        if self._last is not None:
            return max(0, count - self._last)
        costs = [self._whole[place] - self._owed[place] for place in range(max(0, count - c.LAST_ROUNDS), count)]
        return count - max(sum(cost <= c.LAST_ROUNDS_SHARE * free for cost in costs), costs[-1] <= free / 2)

    def _spare(self, number: int, calm: bool) -> float:
        """Compute the work that is left for probes from this round on."""
        place, end = self._place[number], self._ending(calm)
        kept = self._whole[end] - self._owed[end]
        if end == len(self._rounds) and number != self._rounds[-1] and self._last is None:
            kept = c.LAST_ROUNDS_SHARE * (self._allowed(calm) - self._owed[0])
        return self._allowed(calm) - self.spent - self._owed[place] - kept


def _suffix_sums(values: Iterable[float]) -> list[float]:
    """Sum the values from each position to the end.

    >>> _suffix_sums([1, 2, 3])
    [6, 5, 3, 0]
    """
    return list(itertools.accumulate(reversed(list(values)), initial=0))[::-1]
