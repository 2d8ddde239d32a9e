"""Whether a run's requests worked."""

import time
from pathlib import Path

from fedunlearn.audit.report.page import write_report
from fedunlearn.audit.results import Cost, Curve, SiteAudit, Study
from fedunlearn.errors import Refused
from fedunlearn.federation import POLL_SECONDS
from fedunlearn.ledger import status
from fedunlearn.ledger.folder import RunFolder
from fedunlearn.serving.served import current
from simulations.engines.table import Engine
from simulations.studies.material import Material
from simulations.studies.panel import Panel
from simulations.studies.references import Retrainer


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
        model, standing = current(folder), folder.standing()
    done = [request for request in standing.in_force if request.state == "done"]
    if not done:
        raise Refused("no request is in force on this run, so there is nothing to audit. Forget something first.")
    material = Material(folder, [request.target for request in done])
    retrainer = Retrainer(folder, engine, None if folder.settings.strategy == "purge" else model.rounds)
    old_curve = Curve()
    before = retrainer.train([], material.tracing(old_curve)) if material.complete else None
    panel = Panel(retrainer, material, before)
    cost = Cost(seconds=sum(r.seconds or 0 for r in done), client_rounds=sum(r.client_rounds or 0 for r in done))
    methods = " and ".join(dict.fromkeys(str(request.method) for request in done))
    trial = panel.judge(methods, model.module(), cost=cost, receipts=list(standing.requests), curve=panel.curve(folder))
    return Study(
        target=", ".join(dict.fromkeys(str(request.target) for request in done)),
        scenario=folder.settings.scenario.name,
        seeds=[panel.seed([trial], old_curve)],
        notes=[]
        if material.complete
        else ["Forgotten data has been deleted, so the model that saw it cannot be made again."],
    )


def _ask_sites(folder: RunFolder) -> SiteAudit:
    """Where the server is running, it has the sites score the served model now."""
    if folder.is_held():
        folder.database.set_fact("measure", True)
        while folder.database.fact("measure") and folder.is_held():
            time.sleep(POLL_SECONDS)
    now, shown = status.read(folder), ("checked", "replayed", "loss_ratio", "agreement", "estimated_kl", "guessed")
    checks = {r.id: {name: r.details[name] for name in shown if name in r.details} for r in now.requests}
    return SiteAudit(accuracy=now.accuracy, checks={request: figures for request, figures in checks.items() if figures})
