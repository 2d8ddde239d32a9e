"""Having clients run logged rounds again for one erasure, and keeping count of who cannot."""

from collections import Counter
from collections.abc import Callable, Collection, Set
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from fedunlearn.core.failures import Cause, Failure, first_reason
from fedunlearn.core.tensors import finite
from fedunlearn.core.trajectory import ClientStats, TrainState
from fedunlearn.errors import FedUnlearnError
from fedunlearn.methods.lmcleaner.constants import QUORUM
from fedunlearn.methods.lmcleaner.schedule import Cohorts
from fedunlearn.storage.conditions import Conditions
from fedunlearn.storage.update_writer import Written
from fedunlearn.strategies import calls
from fedunlearn.strategies.averaging import Averaging
from fedunlearn.strategies.backend import Backend

HELD_VALUES = 2**25
"""The most values of probers' updates that are held in memory. More are written, and read back one at a time."""


class CheckFailed(FedUnlearnError):
    """The corrected weights are not fit to serve."""


@dataclass
class Replies:
    """What came back from the clients that ran one round again."""

    cohort: dict[str, ClientStats] = field(default_factory=dict)
    updates: dict[str, Callable[[], Tensor]] = field(default_factory=dict)
    """Each reads a client's update, from memory or from a file of `written`."""
    written: list[Written] = field(default_factory=list)
    emptied: set[str] = field(default_factory=set)
    """Clients that have no rows left for it, or that have asked to be forgotten meanwhile."""
    conditions: Conditions = field(default_factory=Conditions)


class Reruns:
    """Has clients run rounds again. One that fails is not asked again, or each round would wait for its timeout."""

    def __init__(self, strategy: Averaging, backend: Backend, cohorts: Cohorts, owners: Set[str], alone: bool) -> None:
        """Check that enough clients are online.

        `owners` must answer. With `alone`, nobody else is going to be asked.
        """
        self._strategy, self._backend, self._owners = strategy, backend, owners
        self._rows = rows_by_client(cohorts) if not alone else {}
        offline = {*self._rows, *owners}.difference(backend.online()) if self._rows or owners else ()
        self.away = dict.fromkeys(sorted(offline), Failure("it is offline"))
        self.rows_trained = 0
        self._require_enough()

    def ask(self, number: int, start: TrainState, clients: Collection[str], into: Replies, real: bool = False) -> None:
        """Have clients run a round. The updates of one that is meant to be `real` go straight to the log's files."""
        if not clients:
            return
        if not finite(start.weights):
            raise CheckFailed("the corrected weights are not finite.")
        log, many = self._strategy.log, (len(clients) - 1) * len(start.weights) > HELD_VALUES
        done = self._strategy.collect(number, start, clients=clients, for_the_log=real or many).on(self._backend)
        into.cohort |= done.cohort
        if done.written:
            into.written.append(done.written)
            stored = log.read(done.written)
            into.updates |= {client: partial(stored.one, client) for client in done.cohort}
        else:
            into.updates |= {client: partial(done.updates.select, 0, row) for row, client in enumerate(done.cohort)}
        into.emptied |= set(clients).difference(done.cohort, done.failed)
        into.conditions |= Conditions(done.conditions.machines, changed=done.conditions.changed)
        self.rows_trained += sum(stats.rows for stats in done.cohort.values())
        if any(failure.cause is Cause.DIVERGED for failure in done.failed.values()):
            raise CheckFailed("training diverges from the corrected weights.")
        if done.failed:
            self.away |= done.failed
            self._require_enough()

    def _require_enough(self) -> None:
        """Raise if too few clients are left. Those that fail while online are at fault, so waiting would not help."""
        offline = set(self.away).difference(self._backend.online()) if self.away else set()
        if owners := {client: why for client, why in self.away.items() if client in self._owners}:
            kind = calls.ClientsOffline if offline >= owners.keys() else calls.NoClientAnswered
            raise kind(f"its logged updates hold those rows, so this needs {first_reason(owners)}.")
        if not is_quorum(self._rows, self.away):
            kind = calls.NoClientAnswered if is_quorum(self._rows, offline) else calls.ClientsOffline
            raise kind(f"too few clients answered: {first_reason(self.away)}.")


def rows_by_client(cohorts: Cohorts) -> dict[str, int]:
    total = Counter[str]()
    for rows in cohorts.values():
        total.update(rows)
    return total


def is_quorum(rows: dict[str, int], away: Collection[str]) -> bool:
    return sum(count for client, count in rows.items() if client not in away) >= QUORUM * sum(rows.values())
