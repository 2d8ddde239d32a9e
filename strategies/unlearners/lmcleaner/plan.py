"""What one erasure will sweep, and what clients may spend on it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from fedunlearn.methods.lmcleaner import schedule
from fedunlearn.methods.lmcleaner.constants import LAST_ROUNDS, MAX_EFFORT, MAX_EFFORT_FOR_TEXT, NEARLY_RETRAINING
from fedunlearn.methods.lmcleaner.schedule import Cohorts, Owners, WorkBudget
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.request import Request
from fedunlearn.storage.rounds import RoundLog
from fedunlearn.strategies.unlearners.lmcleaner.history import History

UNLIMITED = WorkBudget(math.inf, math.inf)


@dataclass(frozen=True)
class SweepPlan:
    rounds: range
    """The rounds that are rewritten."""
    cohorts: Cohorts
    """The clients that may run each of them again."""
    gone: Mapping[str, range]
    """Clients whose logged updates are dropped, and in which rounds."""
    owners: Owners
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
    full_work: int
    """What effort is a share of: those rounds' rows; or, for rows and people, the whole run's."""

    @classmethod
    def of(cls, folder: RunFolder, request: Request) -> SweepPlan:
        log, target = RoundLog(folder), request.target
        gone = request.target_rounds if request.action == "forget" else {}
        owners, touched = gone if target.client_rows else {}, log.rounds_containing(gone)
        first = touched[0] if touched else max(log.last_exact(log.rounds) + 1, log.oldest)
        retained = folder.exclusions().retained.difference(target.whole_clients)
        clean, counted = max(log.last_exact(first - 1) + 1, log.oldest), {}
        for number in range(1 if owners else clean, log.rounds + 1):
            if rows := {client: stats.rows for client, stats in log.cohort(number).items() if client in retained}:
                counted[number] = rows
        cohorts, full_work = (
            {number: rows for number, rows in counted.items() if number >= clean},
            schedule.work(counted),
        )
        own = {number: rows for number, rows in cohorts.items() if number >= first}
        limit = MAX_EFFORT_FOR_TEXT if folder.config.data.generates else MAX_EFFORT
        budget = schedule.default_budget(own, owners, schedule.work(cohorts), limit)
        if request.effort:
            budget = WorkBudget(*[request.effort * full_work] * 2)
        elif owners and schedule.work(own) <= max(budget.most, schedule.default_effort(counted, limit) * full_work):
            # Rows that came late are cheap to replay. Where a correction since then would still keep the result from
            # being exact, a few earlier rounds are replayed too.
            near = schedule.work(own) >= NEARLY_RETRAINING * schedule.work(cohorts)
            further = near and not History.of(folder).owes_nothing_to(folder, request)
            budget = WorkBudget(*[schedule.work(cohorts if further else own)] * 2)
        horizon = touched[-1] + steps if touched and (steps := folder.settings.lmcleaner.horizon) else math.inf
        plan = cls(
            range(first, log.rounds + 1), own, gone, owners, budget, None, horizon, not touched, cohorts, full_work
        )
        last = LAST_ROUNDS if request.replay is None and request.epsilon else request.replay
        if last is None:
            return plan.all_real() if budget.most >= schedule.work(cohorts) else plan
        if request.epsilon and not touched:  # the correction that noise would have to cover is gone
            return plan.all_real()
        return replace(plan, budget=budget if request.effort else UNLIMITED).ending_with(last)

    @property
    def is_all_real(self) -> bool:
        return self.last is not None and self.last >= len(self.retraining)

    def gone_in(self, number: int) -> frozenset[str]:
        return frozenset(client for client, rounds in self.gone.items() if number in rounds)

    def owners_in(self, number: int) -> frozenset[str]:
        return self.gone_in(number) if self.owners else frozenset()

    def ending_with(self, last: int) -> SweepPlan:
        """Make the `last` rounds real. They may reach back before the target's first, into earlier corrections."""
        first = min([self.rounds.start, *list(self.retraining)[::-1][:last]])
        cohorts = {number: rows for number, rows in self.retraining.items() if number >= first}
        return replace(self, rounds=range(first, self.rounds.stop), cohorts=cohorts, last=last)

    def all_real(self) -> SweepPlan:
        return replace(self, budget=UNLIMITED).ending_with(len(self.retraining))

    def least_work(self) -> int:
        """Count the rows of the owners' rounds, and the real rounds that the request fixes."""
        real = set(list(self.cohorts)[::-1][: self.last or 0])
        return sum(
            sum(rows.values()) if t in real else schedule.owed(t, rows, self.owners) for t, rows in self.cohorts.items()
        )
