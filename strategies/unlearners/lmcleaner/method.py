"""What a request to LMCleaner turns into."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from flwr.serverapp import Grid

from fedunlearn.data import encoding, files
from fedunlearn.errors import FedUnlearnError
from fedunlearn.ledger.folder import RunFolder
from fedunlearn.ledger.request import Guarantee, Request
from fedunlearn.ledger.rounds import RoundLog
from fedunlearn.lmcleaner.curvature import Curvature
from fedunlearn.lmcleaner.pairs import LoggedPairs
from fedunlearn.lmcleaner.server_rows import ServerRows
from fedunlearn.lmcleaner.sweep import Responses, Sweep
from fedunlearn.losses import loss_function
from fedunlearn.models.building import rebuild
from fedunlearn.settings.definition import CurvatureMode
from strategies.averaging import Averaging
from strategies.calls import ClientsOffline
from strategies.unlearners.base import Candidate, Unlearner
from strategies.unlearners.lmcleaner.erasure import FEWEST_REAL, QUORUM, Erasure
from strategies.unlearners.lmcleaner.masking import Masking
from strategies.unlearners.lmcleaner.redoing import redo

REAL_SHARE = 1 / 5
"""Of a run's rounds, how many are run again by default, unless the result is poor."""


class LMCleaner(Unlearner[Averaging]):
    name = "lmcleaner"
    options = ("replay", "curvature", "hold", "epsilon", "delta")
    strategy = Averaging
    promise = "approximate"

    def refusal(self, folder: RunFolder, request: Request) -> str | None:
        log, settings, mode = RoundLog(folder), folder.settings, _mode(folder, request)
        if not request.target.clients:
            return "it forgets clients, or rows of a client."
        if mode != "secant" and not settings.lmcleaner.rows:
            return f"{mode} curvature needs rows on the server, and it has none. Name a file in lmcleaner.rows."
        if mode != "secant" and (settings.local.optimizer != "sgd" or settings.local.train):
            return f"{mode} curvature models only the built-in local training by SGD. Use secant."
        if request.delta and not request.epsilon:
            return "delta needs an epsilon."
        if request.epsilon and request.replay == 0:
            return "noise can ruin a model, so it must be checked by a replay. Leave out --replay 0."
        touched = log.rounds_of(request.target.clients)
        if touched and settings.log.precision == "none":
            return 'log.precision is "none", so no updates were logged. Use --method retrain.'
        if touched and touched[0] < log.oldest:
            return (
                f"it took part from round {touched[0]}, and log.window keeps only rounds {log.oldest} to "
                f"{log.rounds}. Use --method retrain."
            )
        if touched and request.replay == 0 and mode == "secant":
            pairs = LoggedPairs(log, _trusted(folder, request))
            if not _can_sweep(pairs, range(touched[0], log.rounds + 1)):
                return "no retained client has two logged rounds to learn curvature from. Leave out --replay 0."
        return None

    def needs_model(self, folder: RunFolder, request: Request) -> bool:
        return request.replay != 0 or bool(request.target.samples) or _mode(folder, request) != "secant"

    def asks(self, folder: RunFolder, request: Request) -> Mapping[str, range]:
        log, target = RoundLog(folder), request.target
        redone = dict.fromkeys(target.clients or (), range(1, log.rounds + 1)) if target.samples else {}
        return log.spans(_replayed(log, request)) | redone

    def can_spare(self, folder: RunFolder, request: Request, clients: Collection[str]) -> bool:
        log, target = RoundLog(folder), request.target
        retained = folder.standing().retained.difference(target.whole_clients)
        for cohort in map(log.cohort, _replayed(log, request)):
            rows = {client: share.rows for client, share in cohort.items() if client in retained}
            if sum(count for client, count in rows.items() if client not in clients) < QUORUM * sum(rows.values()):
                return False
        return set(clients).isdisjoint(target.clients or ())

    def plan(self, folder: RunFolder, request: Request) -> dict[str, Any]:
        log = RoundLog(folder)
        touched = log.rounds_of(request.target.clients or ())
        rounds = log.rounds - touched[0] + 1 if touched else 0
        allowed = min(rounds, _allowance(log, request))
        plan = {"rounds_touched": len(touched), "rounds_rewritten": rounds, "client_rounds": allowed}
        if request.replay is None and FEWEST_REAL < allowed < rounds:
            plan |= {"client_rounds": FEWEST_REAL, "client_rounds_if_hard": allowed}
        redone = {"rounds_redone_by_the_client": len(touched)} if request.target.samples else {}
        return plan | redone | {"curvature": _mode(folder, request)}

    def unlearn(self, strategy: Averaging, grid: Grid, request: Request) -> Candidate:
        folder, log = strategy.folder, strategy.log
        if request.action == "follow-up":  # the log is already corrected; the real rounds are what is owed
            if log.is_exact(log.rounds):
                return Candidate("exact", details={"note": "The run has been retrained since."})
            return Erasure(strategy, grid, max(request.details["from_round"], log.oldest)).replayed(
                _allowance(log, request)
            )
        clients = request.target.clients or ()
        touched = log.rounds_of(clients)
        if not touched:
            return _already_out(strategy, grid, request)
        rounds, responses = range(touched[0], log.rounds + 1), _responses(folder, log, request)
        replay = _allowance(log, request)
        if replay and responses.evidence(rounds) < 1:
            replay = max(replay, len(rounds))
        probe = request.replay is None and not request.epsilon and replay < len(rounds)
        swept = [number for number in touched if number <= log.rounds - (1 if probe else replay)]
        horizon = folder.settings.lmcleaner.horizon
        sweep = Sweep(
            log,
            rounds,
            responses,
            gone=set(clients),
            replacements=redo(strategy, grid, clients[0], swept) if request.target.samples else {},
            last_response=touched[-1] + horizon if horizon else math.inf,
        )
        notes: dict[str, Any] = {"curvature": _mode(folder, request)}
        notes |= {"rounds_redone_by_the_client": len(swept)} if request.target.samples else {}
        erasure = Erasure(strategy, grid, rounds.start, sweep, Masking.of(folder, request), notes)
        if not replay:
            return erasure.swept("Nothing was replayed or checked, as asked.")
        try:
            return erasure.replayed(replay, probe)
        except ClientsOffline as error:
            if request.epsilon or request.target.samples or not _can_sweep(responses, rounds):
                raise FedUnlearnError(f"this erasure cannot be made from the log alone, and {error}") from None
            return erasure.swept(f"Nothing was replayed or checked: {error}", follow_up="owed")


def _already_out(strategy: Averaging, grid: Grid, request: Request) -> Candidate:
    """No logged round has the target. An earlier correction may have drawn on it, though, and so is not exact."""
    log = strategy.log
    clean = log.last_exact(log.rounds)
    if clean == log.rounds or not (request.replay or request.epsilon):
        guarantee: Guarantee = "exact" if clean == log.rounds else "approximate"
        return Candidate(guarantee, details={"note": "No logged round has the target in it."})
    # The correction that noise would have to cover is gone, so only running all of its rounds again can stand for it.
    erasure = Erasure(strategy, grid, max(clean + 1, log.oldest))
    candidate = erasure.replayed(log.rounds if request.epsilon else request.replay or 0)
    if request.epsilon and candidate.guarantee != "exact":
        raise FedUnlearnError(
            "the target was corrected for earlier, and noise cannot be added now. Use --method retrain."
        )
    return candidate


def _replayed(log: RoundLog, request: Request) -> range:
    """The rounds that are run again if the first attempts pass."""
    touched = log.rounds_of(request.target.clients or ())
    return range(max(touched[0], log.rounds + 1 - _allowance(log, request)), log.rounds + 1) if touched else range(0)


def _allowance(log: RoundLog, request: Request) -> int:
    return max(FEWEST_REAL, int(REAL_SHARE * log.rounds)) if request.replay is None else request.replay


def _mode(folder: RunFolder, request: Request) -> CurvatureMode:
    return request.curvature or folder.settings.lmcleaner.curvature


def _trusted(folder: RunFolder, request: Request) -> frozenset[str]:
    return folder.standing().eligible.difference(request.target.clients or ())


def _responses(folder: RunFolder, log: RoundLog, request: Request) -> Responses:
    settings, mode = folder.settings, _mode(folder, request)
    if mode == "secant":
        return LoggedPairs(log, _trusted(folder, request))
    rows = encoding.encode(files.read_inputs(settings.lmcleaner.rows, settings, folder.brief.data), folder.brief.data)
    model, curvature = rebuild(folder.brief).to(log.device), Curvature(mode, settings.lmcleaner.damping)
    return ServerRows(
        log, folder.standing().retained, model, rows, curvature, settings.local, loss_function(folder.brief)
    )


def _can_sweep(responses: Responses, rounds: range) -> bool:
    """One round needs no curvature."""
    return len(rounds) == 1 or responses.evidence(rounds) > 0
