"""What a request to LMCleaner turns into."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from fedunlearn.data import encoding, files, subjects
from fedunlearn.errors import FedUnlearnError
from fedunlearn.methods.lmcleaner import schedule
from fedunlearn.methods.lmcleaner.constants import NEARLY_RETRAINING
from fedunlearn.methods.lmcleaner.curvature import Curvature
from fedunlearn.methods.lmcleaner.guessing import Responses
from fedunlearn.methods.lmcleaner.pairs import LoggedPairs
from fedunlearn.methods.lmcleaner.server_rows import ServerRows
from fedunlearn.methods.lmcleaner.settings import CurvatureMode, LMCleanerOptions
from fedunlearn.models.building import rebuild
from fedunlearn.storage.app import App
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.request import Guarantee, Request
from fedunlearn.storage.rounds import RoundLog
from fedunlearn.strategies.averaging import Averaging
from fedunlearn.strategies.backend import Backend
from fedunlearn.strategies.calls import ClientsOffline
from fedunlearn.strategies.qualifications import EARLIER_ERASURE
from fedunlearn.strategies.unlearners.base import Candidate, Report, Unlearner
from fedunlearn.strategies.unlearners.lmcleaner.erasure import Erasure
from fedunlearn.strategies.unlearners.lmcleaner.history import History
from fedunlearn.strategies.unlearners.lmcleaner.plan import SweepPlan
from fedunlearn.strategies.unlearners.lmcleaner.rerunning import is_quorum, rows_by_client
from fedunlearn.strategies.unlearners.retrain import Retrain
from fedunlearn.system import compute


class LMCleanerUnlearner(Unlearner[Averaging]):
    name = "lmcleaner"
    options, can_hold = LMCleanerOptions, True
    strategy = Averaging
    promise = "approximate"

    def refusal(self, folder: RunFolder, request: Request) -> str | None:
        log, settings, mode = RoundLog(folder), folder.settings, _mode(folder, request)
        if not (request.target.clients or request.target.subjects):
            return "it forgets clients, rows of a client, or people."
        if (app := App.of(folder)) and app.why_only_retraining:
            return f"{app.why_only_retraining} Use --method retrain."
        if mode not in ("probe", "secant") and not settings.lmcleaner.rows:
            return f"{mode} curvature needs rows on the server, and it has none. Name a file in lmcleaner.rows."
        if mode not in ("probe", "secant") and (settings.local.optimizer != "sgd" or settings.local.train):
            return f"{mode} curvature models only the built-in local training by SGD. Use probe."
        if request.delta and not request.epsilon:
            return "delta needs an epsilon."
        if request.replay == 0 and (request.epsilon or request.curvature == "probe"):
            work = "noise must be checked" if request.epsilon else "probes are run"
            return f"{work} by clients. Leave out --replay 0."
        if not (touched := log.rounds_within(request.target_rounds)):
            return None
        if settings.log.precision == "none":
            return 'log.precision is "none", so no updates were logged. Use --method retrain.'
        if touched[0] < log.oldest:
            return (
                f"it took part from round {touched[0]}, and log.window keeps only rounds {log.oldest} to "
                f"{log.rounds}. Use --method retrain."
            )
        if mode == "secant" and not _pairs(folder, request).known(range(touched[0], log.rounds + 1)):
            return "no retained client has two logged rounds to learn curvature from. Let clients probe instead."
        if request.effort and (plan := SweepPlan.of(folder, request)).least_work() > plan.budget.most:
            least = math.ceil(100 * plan.least_work() / plan.full_work) / 100
            return f"the rounds that must be run again take more than that effort. Raise it to {least:g} or more."
        return None

    def needs_model(self, folder: RunFolder, request: Request) -> bool:
        return request.replay != 0 or bool(request.target.client_rows) or _mode(folder, request) != "secant"

    def asks(self, folder: RunFolder, request: Request) -> Mapping[str, range]:
        if not _has_work(folder, request):
            return {}
        plan = SweepPlan.of(folder, request)
        spans = RoundLog(folder).spans(plan.rounds)
        return {client: rounds for client, rounds in spans.items() if request.replay != 0 or client in plan.owners}

    def can_spare(self, folder: RunFolder, request: Request, clients: Collection[str]) -> bool:
        plan = SweepPlan.of(folder, request)
        return plan.owners.keys().isdisjoint(clients) and is_quorum(rows_by_client(plan.cohorts), clients)

    def plan(self, folder: RunFolder, request: Request) -> dict[str, Any]:
        if request.target.subjects and not request.found:
            return {"note": "The work is known once the sites have said what they have. `locate` asks them."}
        found = {"rounds_touched": len(RoundLog(folder).rounds_within(request.target_rounds))}
        if not _has_work(folder, request):
            return found | {"rounds_rewritten": 0, "client_work": 0}
        plan, mode = SweepPlan.of(folder, request), _mode(folder, request)
        probes = sum(map(schedule.probe_cost, list(plan.cohorts.values())[: -plan.last or None])) if plan.last else 0
        fixed = plan.least_work() + probes * (mode == "probe")
        calm, most = (
            round((fixed if math.isinf(rows) else rows) / max(1, plan.full_work), 3)
            for rows in (plan.budget.calm if mode == "probe" else plan.budget.most, plan.budget.most)
        )
        work = {"client_work": most} | ({"client_work_if_calm": calm} if calm < most else {})
        return found | {"rounds_rewritten": len(plan.rounds)} | work | {"curvature": mode}

    def unlearn(self, strategy: Averaging, backend: Backend, request: Request) -> Candidate:
        folder, log = strategy.folder, strategy.log
        if not _has_work(folder, request):  # an earlier correction may have drawn on the target, and so is not exact
            clean = log.is_exact(log.rounds)
            untouched = not clean and History.of(folder).owes_nothing_to(folder, request)
            guarantee: Guarantee = "exact" if clean or untouched else "approximate"
            first = request.action == "forget"
            note = "No logged round has the target in it." if first else "The run has been retrained since."
            return Candidate(guarantee, report=Report(note=note), qualifications=[EARLIER_ERASURE] * untouched)
        plan, mode = SweepPlan.of(folder, request), _mode(folder, request)
        erasure = Erasure(strategy, backend, request, mode)
        responses = None if mode == "probe" or plan.repair or plan.is_all_real else _responses(folder, request, mode)
        if request.replay == 0 and responses:
            candidate = erasure.from_the_log(plan, responses, "Nothing was run again or checked, as asked.")
        else:
            try:
                candidate = erasure.with_clients(plan, responses, escalate=request.effort is None)
            except ClientsOffline as error:
                candidate = _without_clients(erasure, request, error)
        assert candidate
        return _with_retrain_note(candidate, folder, request)

    def starts_over(self, folder: RunFolder, request: Request) -> bool:
        if request.replay == 0 or not _has_work(folder, request):
            return False
        plan = SweepPlan.of(folder, request)
        return plan.is_all_real and schedule.work(plan.retraining) >= NEARLY_RETRAINING * plan.full_work

    def start_over(self, strategy: Averaging, backend: Backend, request: Request) -> Candidate | None:
        """Retrain under the new schema, as every round would be run again anyway."""
        try:
            candidate = Retrain().start_over(strategy, backend, request)
        except FedUnlearnError:  # a client is away, and its logged updates can stand in under the old schema alone
            return None
        return _with_retrain_note(candidate, strategy.folder, request)


def _with_retrain_note(candidate: Candidate, folder: RunFolder, request: Request) -> Candidate:
    by_choice = request.replay is None and not request.asks_for_work and SweepPlan.of(folder, request).is_all_real
    if candidate.report.note or not by_choice:
        return candidate
    first = getattr(candidate.report, "from_round", 1)
    note = f"A correction would have saved little here, so every round {f'from {first} ' * (first > 1)}was run again."
    return replace(candidate, report=candidate.report.model_copy(update={"note": note}))


def _without_clients(erasure: Erasure, request: Request, error: ClientsOffline) -> Candidate:
    """Correct from the log alone, to be repaired later, if the log vouches for it. Otherwise the request waits."""
    pairs = _pairs(erasure.strategy.folder, request)
    plan = SweepPlan.of(erasure.strategy.folder, request.but(replay=0))
    if not (request.waits_for or request.epsilon or plan.owners or plan.repair) and pairs.known(plan.rounds):
        erasure.mode = "secant"
        if candidate := erasure.from_the_log(plan, pairs, f"Nothing was run again or checked: {error}", owed=True):
            return candidate
    raise ClientsOffline(
        f"{error} The log alone does not vouch for a correction. It is served when they return. To erase from the log "
        "alone all the same, ask with --replay 0."
    )


def _has_work(folder: RunFolder, request: Request) -> bool:
    log = RoundLog(folder)
    if request.action == "forget" and log.rounds_containing(request.target_rounds):
        return True
    wanted = request.action == "follow-up" or request.asks_for_work
    return wanted and not log.is_exact(log.rounds) and log.oldest <= log.rounds


def _mode(folder: RunFolder, request: Request) -> CurvatureMode:
    mode = request.curvature or folder.settings.lmcleaner.curvature
    return "secant" if mode == "probe" and request.replay == 0 else mode


def _pairs(folder: RunFolder, request: Request) -> LoggedPairs:
    log = RoundLog(folder, compute.device(folder.settings))
    return LoggedPairs(log, folder.exclusions().eligible.difference(request.holders))


def _responses(folder: RunFolder, request: Request, mode: CurvatureMode) -> Responses:
    if mode == "probe" or mode == "secant":
        return _pairs(folder, request)
    settings, log = folder.settings, RoundLog(folder, compute.device(folder.settings))
    exclusions, table = folder.exclusions(), files.read_inputs(settings.lmcleaner.rows, settings, folder.config.data)
    table = subjects.without(table, exclusions.names(exclusions.omitted_subjects), settings.data)
    rows = encoding.encode(table, folder.config.data)
    model, curvature = rebuild(folder.config).to(log.device), Curvature(mode, settings.lmcleaner.damping)
    return ServerRows(log, exclusions.retained, model, rows, curvature, settings.local, folder.config.loss())
