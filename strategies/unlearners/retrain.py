"""`retrain`: the exact reference, run again from the last round that is known to be clean."""

from collections.abc import Collection, Mapping
from typing import Any

from flwr.serverapp import Grid

from fedunlearn.errors import FedUnlearnError
from fedunlearn.ledger.folder import RunFolder
from fedunlearn.ledger.request import Request, Target
from fedunlearn.ledger.rounds import RoundLog
from fedunlearn.ledger.store import Staged
from fedunlearn.lmcleaner.propagation import Point
from strategies import calls
from strategies.averaging import Averaging
from strategies.unlearners.base import Candidate, Unlearner


class Retrain(Unlearner[Averaging]):
    """A client that was picked for a round, and had no part in it, is asked again if it is there now."""

    name = "retrain"
    options = ("hold",)
    strategy = Averaging
    promise = "exact"
    afresh = True

    def needs_clients(self, request: Request) -> bool:
        return True

    def refusal(self, folder: RunFolder, request: Request) -> str | None:
        return "only a purge run has transfer rows." if request.target.transfer_rows else None

    def asks(self, folder: RunFolder, request: Request) -> Mapping[str, range]:
        log = RoundLog(folder)
        return log.spans(range(1, log.rounds + 1))  # a new schema, or an edited file, sends it back to the start

    def plan(self, folder: RunFolder, request: Request) -> dict[str, Any]:
        log = RoundLog(folder)
        clean = _last_clean(log, request.target, folder.standing().eligible)
        return {"from_round": clean + 1, "client_rounds": log.rounds - clean}

    def unlearn(self, strategy: Averaging, grid: Grid, request: Request) -> Candidate:
        log, there = strategy.log, calls.online(grid, strategy.folder.standing().eligible)
        clean = _last_clean(log, request.target, there)
        return _rerun(strategy, grid, there, clean, log.checkpoint(clean), [])

    def starts_over(self, folder: RunFolder, request: Request) -> bool:
        return True

    def start_over(self, strategy: Averaging, grid: Grid, request: Request) -> Candidate:
        (start, frozen), there = strategy.initial(), calls.online(grid, strategy.folder.standing().eligible)
        return _rerun(strategy, grid, there, 0, start, strategy.log.stage_start(start, frozen))


def _rerun(
    strategy: Averaging, grid: Grid, there: set[str], clean: int, point: Point, staged: list[Staged], spent: int = 0
) -> Candidate:
    log, conditions, retired = strategy.log, strategy.log.conditions(), list[str]()
    for number in range(clean + 1, log.rounds + 1):
        returning, answered = conditions[number].absent & there, log.cohort(number)
        done = strategy.run_round(grid, number, point, clients={*answered, *returning})
        if lost := {client: reason for client, reason in done.dropped.items() if client in answered}:
            raise FedUnlearnError(
                f"retraining needs every retained client, and round {number} lost {calls.first_reason(lost)}."
            )
        if (edited := log.rounds_of(done.conditions.changed)) and edited[0] <= clean:  # or two files would be mixed
            strategy.folder.store.discard(staged)
            earlier = log.last_exact(edited[0] - 1)
            return _rerun(strategy, grid, there, earlier, log.checkpoint(earlier), [], spent + number - clean)
        staged += log.stage(done, exact=True)
        retired += [f"dropped/{number}/{client}" for client in returning.intersection(done.cohort)]
        point = done.end
    client_rounds = spent + log.rounds - clean
    work = client_rounds / (log.rounds - clean) if client_rounds else 0.0
    return Candidate(
        "exact", staged, retired, client_rounds=client_rounds, client_work=work, details={"from_round": clean + 1}
    )


def _last_clean(log: RoundLog, target: Target, there: Collection[str]) -> int:
    """The server does not know who holds a class, so any round may have seen one."""
    touched = log.rounds_of(target.clients)[:1] if target.clients else [1]
    lacking = (t for t, own in enumerate(log.conditions()) if own.changed or not own.absent.isdisjoint(there))
    return log.last_exact(at_most=min([*touched, next(lacking, log.rounds + 1)]) - 1)
