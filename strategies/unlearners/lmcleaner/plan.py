"""What one erasure will sweep, and what clients may spend on it."""

import math
from dataclasses import dataclass, replace

from fedunlearn.methods.lmcleaner import schedule
from fedunlearn.methods.lmcleaner.constants import LAST_ROUNDS
from fedunlearn.methods.lmcleaner.schedule import Cohorts, WorkBudget
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.request import Request
from fedunlearn.storage.rounds import RoundLog

UNLIMITED = WorkBudget(math.inf, math.inf)


@dataclass(frozen=True)
class SweepPlan:
    rounds: range
    """The rounds that are rewritten."""
    cohorts: Cohorts
    """The clients that may run each of them again."""
    gone: frozenset[str]
    """Clients whose logged updates are dropped."""
    owners: frozenset[str]
    """Those of them that stay, and so run their rounds again without the forgotten rows."""
    budget: WorkBudget
    last: int | None
    """How many rounds at the end are real, where the request fixes that."""
    horizon: float
    """After this round the correction is carried forward as it is."""
    repair: bool
    """Whether the log has been corrected already, without probes, so that each round needs one."""
    retraining: Cohorts
    """The rounds from the last clean checkpoint."""

    @classmethod
    def of(cls, folder: RunFolder, request: Request) -> "SweepPlan":
        log, target = RoundLog(folder), request.target
        gone = frozenset(target.clients or ()) if request.action == "forget" else frozenset()
        owners, touched = gone if target.samples else frozenset(), log.rounds_containing(gone)
        first = touched[0] if touched else max(log.last_exact(log.rounds) + 1, log.oldest)
        retained = folder.exclusions().retained.difference(target.whole_clients)
        cohorts = {}
        for number in range(max(log.last_exact(first - 1) + 1, log.oldest), log.rounds + 1):
            if rows := {client: stats.rows for client, stats in log.cohort(number).items() if client in retained}:
                cohorts[number] = rows
        own = {number: rows for number, rows in cohorts.items() if number >= first}
        budget = schedule.default_budget(own, owners, schedule.work(cohorts))
        if request.effort:
            budget = WorkBudget(*[request.effort * schedule.work(cohorts)] * 2)
        horizon = touched[-1] + steps if touched and (steps := folder.settings.lmcleaner.horizon) else math.inf
        plan = cls(range(first, log.rounds + 1), own, gone, owners, budget, None, horizon, not touched, cohorts)
        last = LAST_ROUNDS if request.replay is None and request.epsilon else request.replay
        if last is None:
            return plan.all_real() if budget.most >= schedule.work(cohorts) else plan
        if request.epsilon and not touched:  # the correction that noise would have to cover is gone
            return plan.all_real()
        return replace(plan, budget=budget if request.effort else UNLIMITED).ending_with(last)

    @property
    def is_all_real(self) -> bool:
        return self.last is not None and self.last >= len(self.retraining)

    def ending_with(self, last: int) -> "SweepPlan":
        """Make the `last` rounds real. They may reach back before the target's first, into earlier corrections."""
        first = min([self.rounds.start, *list(self.retraining)[::-1][:last]])
        cohorts = {number: rows for number, rows in self.retraining.items() if number >= first}
        return replace(self, rounds=range(first, self.rounds.stop), cohorts=cohorts, last=last)

    def all_real(self) -> "SweepPlan":
        return replace(self, budget=UNLIMITED).ending_with(len(self.retraining))

    def least_work(self) -> int:
        """Count the rows of the owners' rounds, and the real rounds that the request fixes."""
        real = set(list(self.cohorts)[::-1][: self.last or 0])
        return sum(n for t, rows in self.cohorts.items() for c, n in rows.items() if t in real or c in self.owners)
