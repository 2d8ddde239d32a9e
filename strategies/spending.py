"""The server's record of what clients have spent on private training, and what a receipt must say of it."""

from dataclasses import dataclass, field, replace

from fedunlearn.core.failures import Cause
from fedunlearn.core.messages import Assignment, Trained
from fedunlearn.methods.dp_sgd import TrainedPrivately
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.rounds import RoundLog
from fedunlearn.storage.store import client_source
from fedunlearn.strategies.base import RerunFindings
from fedunlearn.strategies.calls import Answers, Call
from fedunlearn.strategies.qualifications import names

FRESH_NOISE = "Training is private, so each round draws fresh noise, and no other run has this model's bytes."
BOOKED = "Clients computed {updates} update(s) again, and booked each. The highest ε among them is now {epsilon:.3g}."
NO_LOSS = "Private clients send no loss, so the result was not checked against one."
NO_BUDGET = "The privacy budget of {} did not pay for all that was asked. No logged update was dropped for that."
OWN_SEEDS = (
    "Real sites seed `local.train` themselves. If it or the model draws random numbers, no other run has this "
    "model's bytes."
)


@dataclass
class Spending:
    """It is recorded as each reply comes, since work that is thrown away has been paid for too."""

    folder: RunFolder
    _updates: int = 0
    _highest: float = 0.0
    _refused: set[str] = field(default_factory=set)

    def record(self, answers: Answers[Trained], again: bool) -> None:
        spent = {c: round(reply.spent, 4) for c, reply in answers.usable.items() if isinstance(reply, TrainedPrivately)}
        if again:
            self._updates, self._highest = self._updates + len(spent), max([self._highest, *spent.values()])
            self._refused |= {client for client, why in answers.failed.items() if why.cause is Cause.NO_BUDGET}
        if not spent:
            return
        store, database = self.folder.store, self.folder.database
        with self.folder.changing():
            store.replace([store.stage("spend", c, None, [client_source(c)], {"epsilon": e}) for c, e in spent.items()])
            served = database.fact("served")
            shown = {"epsilon_spent": served["details"].get("epsilon_spent", {}) | spent}
            database.set_fact("served", served | {"details": served["details"] | shown})

    def findings(self) -> RerunFindings:
        settings = self.folder.settings
        if not settings.privacy.noise:
            unseeded = self.folder.manifest.deployed and settings.local.train
            return RerunFindings(qualifications=[OWN_SEEDS] if unseeded else [])
        limits = [FRESH_NOISE, *[NO_BUDGET.format(names(self._refused))] * bool(self._refused)]
        if not self._updates:
            return RerunFindings(qualifications=limits)
        cost = {"updates": self._updates, "epsilon": self._highest}
        return RerunFindings(qualifications=[*limits, BOOKED.format(**cost), NO_LOSS], details={"privacy": cost})


def with_later_rounds[T](call: Call[T], log: RoundLog) -> Call[T]:
    """Tell each client how many of its logged rounds follow this one.

    Retraining that a budget cannot pay for then fails at that client's first round, before the others have spent more.
    """

    def told(given: Assignment) -> Assignment:
        ahead = sum(number > (given.task.repeats or 0) for number in log.rounds_of([given.client]))
        return replace(given, task=given.task.model_copy(update={"ahead": ahead}))

    return replace(call, assignments=list(map(told, call.assignments)))
