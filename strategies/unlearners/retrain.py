"""`retrain`: the exact reference, run again from the last round that is known to be clean."""

from typing import Any

from flwr.serverapp import Grid

from fedunlearn.errors import FedUnlearnError
from fedunlearn.ledger.folder import RunFolder
from fedunlearn.ledger.request import Request, Target
from fedunlearn.ledger.rounds import RoundLog
from fedunlearn.ledger.store import Staged
from strategies.averaging import Averaging
from strategies.calls import first_reason
from strategies.unlearners.base import Candidate, Unlearner


class Retrain(Unlearner[Averaging]):
    name = "retrain"
    options = ("hold",)
    strategy = Averaging
    promise = "exact"

    def needs_clients(self, request: Request) -> bool:
        return True

    def refusal(self, folder: RunFolder, request: Request) -> str | None:
        return "only a purge run has transfer rows." if request.target.transfer_rows else None

    def plan(self, folder: RunFolder, request: Request) -> dict[str, Any]:
        log = RoundLog(folder)
        clean = _last_clean(log, request.target)
        return {"from_round": clean + 1, "client_rounds": log.rounds - clean}

    def unlearn(self, strategy: Averaging, grid: Grid, request: Request) -> Candidate:
        log = strategy.log
        clean = _last_clean(log, request.target)
        point = log.checkpoint(clean)
        staged: list[Staged] = []
        for number in range(clean + 1, log.rounds + 1):
            done = strategy.run_round(grid, number, point)
            if done.dropped:
                raise FedUnlearnError(
                    f"retraining needs every retained client, and round {number} lost {first_reason(done.dropped)}."
                )
            staged += log.stage(done, exact=True)
            point = done.end
        return Candidate("exact", staged, client_rounds=log.rounds - clean, details={"from_round": clean + 1})


def _last_clean(log: RoundLog, target: Target) -> int:
    """The server does not know who holds a class, so any round may have seen one."""
    touched = log.rounds_of(target.clients) if target.clients else [1]
    return log.last_exact(at_most=touched[0] - 1 if touched else log.rounds)
