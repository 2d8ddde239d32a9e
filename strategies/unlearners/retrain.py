"""`retrain`: the exact reference, run again from the last round that is known to be clean."""

from collections.abc import Collection, Mapping, Set
from dataclasses import replace
from typing import Any

from fedunlearn.core.failures import first_reason
from fedunlearn.errors import FedUnlearnError
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.request import Request
from fedunlearn.storage.rounds import RoundLog
from fedunlearn.storage.store import Staged
from fedunlearn.strategies.averaging import Averaging
from fedunlearn.strategies.backend import Backend
from fedunlearn.strategies.unlearners.base import Candidate, Report, Unlearner


class RetrainReport(Report, frozen=True):
    from_round: int


class Retrain(Unlearner[Averaging]):
    """Runs rounds again without the target. A client that was picked but had no part is asked if it is there now."""

    name = "retrain"
    can_hold = True
    strategy = Averaging
    promise = "exact"
    afresh = True

    def needs_clients(self, request: Request) -> bool:
        return True

    def asks(self, folder: RunFolder, request: Request) -> Mapping[str, range]:
        log = RoundLog(folder)
        return log.spans(range(1, log.rounds + 1))  # a new schema, or an edited file, sends it back to the start

    def plan(self, folder: RunFolder, request: Request) -> dict[str, Any]:
        log = RoundLog(folder)
        clean = _last_clean(log, request, folder.exclusions().eligible)
        return {"from_round": clean + 1, "client_rounds": log.rounds - clean}

    def unlearn(self, strategy: Averaging, backend: Backend, request: Request) -> Candidate:
        there = strategy.folder.exclusions().eligible.intersection(backend.online())
        candidate = _rerun(strategy, backend, there, _last_clean(strategy.log, request, there))
        if request.target.client_rows:  # as for every method, this is counted against training the whole run again
            return replace(candidate, client_work=candidate.client_rounds / max(1, strategy.log.rounds))
        return candidate

    def starts_over(self, folder: RunFolder, request: Request) -> bool:
        return True

    def start_over(self, strategy: Averaging, backend: Backend, request: Request) -> Candidate:
        there = strategy.folder.exclusions().eligible.intersection(backend.online())
        return _rerun(strategy, backend, there, None)


def _rerun(strategy: Averaging, backend: Backend, there: Set[str], clean: int | None, spent: int = 0) -> Candidate:
    """Run the rounds after checkpoint `clean` again; or, given None, all of them from a new initial model."""
    log, staged = strategy.log, list[Staged]()
    if clean is None:
        state, frozen = strategy.initial()
        clean, staged = 0, log.stage_start(state, frozen)
    else:
        state = log.checkpoint(clean := strategy.retrains_from(clean))
    strategy.rewind()
    conditions, retired = log.conditions(), list[str]()
    for number in range(clean + 1, log.rounds + 1):
        returning, answered = conditions[number].absent & there, log.cohort(number)
        done = strategy.round(number, state, clients={*answered, *returning}, for_the_log=True).on(backend)
        if lost := {client: reason for client, reason in done.failed.items() if client in answered}:
            reason = first_reason(lost)
            raise FedUnlearnError(f"retraining needs every retained client, and round {number} lost {reason}.")
        if (edited := log.rounds_of(done.conditions.changed)) and edited[0] <= clean:  # or two files would be mixed
            strategy.folder.store.discard([*staged, *log.stage(done, exact=True)])
            return _rerun(strategy, backend, there, log.last_exact(edited[0] - 1), spent + number - clean)
        staged += log.stage(done, exact=True)
        retired += [f"dropped/{number}/{client}" for client in returning.intersection(done.cohort)]
        state = done.end
    client_rounds = spent + log.rounds - clean
    work = client_rounds / (log.rounds - clean) if client_rounds else 0.0
    report = RetrainReport(from_round=clean + 1)
    return Candidate("exact", staged, retired, client_rounds=client_rounds, client_work=work, report=report)


def _last_clean(log: RoundLog, request: Request, there: Collection[str]) -> int:
    """Find the last round that needs no rerun. The server does not know who has a class, so any may have seen one."""
    touched = [1] if request.target.label else log.rounds_within(request.target_rounds)[:1]
    lacking = (t for t, own in enumerate(log.conditions()) if own.changed or not own.absent.isdisjoint(there))
    return log.last_exact(at_most=min([*touched, next(lacking, log.rounds + 1)]) - 1)
