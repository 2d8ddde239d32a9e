"""Auditing whether a run's requests worked."""

import time
from pathlib import Path

from fedunlearn.errors import Refused
from fedunlearn.evaluation.report.page import write_report
from fedunlearn.evaluation.results import Cost, Curve, SiteAudit, Study
from fedunlearn.methods.table import CHECK_FIGURES
from fedunlearn.service.federation import POLL_SECONDS
from fedunlearn.serving.served import current
from fedunlearn.simulations.audit.reference_models import ReferenceModels
from fedunlearn.simulations.audit.retraining import Retrainer
from fedunlearn.simulations.audit.splits import EvalSplits
from fedunlearn.simulations.backends.table import Engine
from fedunlearn.storage import status
from fedunlearn.storage.folder import RunFolder

DELETED = "Forgotten data has been deleted, so the model that saw it cannot be made again."


def audit(folder: RunFolder, engine: str | Engine, report: Path | None) -> Study | SiteAudit:
    if folder.manifest.deployed and report:
        raise Refused("a report compares with retrains, which a deployed run cannot have.")
    if folder.manifest.deployed:
        return _ask_sites(folder)
    study = _retrain_and_judge(folder, engine)
    if report:
        write_report(study, report)
    return study


def _retrain_and_judge(folder: RunFolder, engine: str | Engine) -> Study:
    """Retrain with and without all that is in force, and judge the served model between them."""
    with folder.database.transaction(write=False):
        model, exclusions = current(folder), folder.exclusions()
    done = [request for request in exclusions.in_force if request.state == "done"]
    if not done:
        raise Refused("no request is in force on this run, so there is nothing to audit. Forget something first.")
    splits = EvalSplits(folder, [request.target for request in done])
    retrainer = Retrainer(folder, engine, model.rounds if folder.settings.averages else None)
    old_curve = Curve()
    before = retrainer.train([], splits.tracing(old_curve)) if splits.complete else None
    references = ReferenceModels(retrainer, splits, before)
    cost = Cost(seconds=sum(r.seconds or 0 for r in done), client_rounds=sum(r.client_rounds or 0 for r in done))
    methods = " and ".join(dict.fromkeys(str(request.method) for request in done))
    receipts = list(exclusions.requests)
    trial = references.judge(methods, model.module(), cost=cost, receipts=receipts, curve=splits.curve(folder))
    return Study(
        target=", ".join(dict.fromkeys(str(request.target) for request in done)),
        scenario=folder.settings.scenario.name,
        seeds=[references.seed([trial], old_curve)],
        notes=[] if splits.complete else [DELETED],
    )


def _ask_sites(folder: RunFolder) -> SiteAudit:
    """Report the sites' own figures. Where the server is running, it has them score the served model now."""
    if folder.is_locked():
        folder.requests.accuracy_wanted = True
        while folder.requests.accuracy_wanted and folder.is_locked():
            time.sleep(POLL_SECONDS)
    now = status.read(folder)
    checks = {r.id: {name: r.details[name] for name in CHECK_FIGURES if name in r.details} for r in now.requests}
    checks = {request: figures for request, figures in checks.items() if figures}
    return SiteAudit(accuracy=now.accuracy, metrics=now.metrics, checks=checks)
