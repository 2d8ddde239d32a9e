"""The demo: train with a client that plants a backdoor, forget it, and compare with retraining."""

import itertools
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedunlearn.audit import tables, wording
from fedunlearn.audit.report.page import write_report
from fedunlearn.audit.results import Cost, Study, Trial
from fedunlearn.ledger.folder import REPORT, refuse_other_files
from fedunlearn.ledger.request import Target
from simulations.engines.table import Engine
from simulations.studies.material import Material
from simulations.studies.panel import Panel
from simulations.studies.references import Retrainer
from simulations.training import train

EXPERIMENT = Path(__file__).parent / "experiments" / "digits-backdoor.toml"


def unused(name: Path) -> Path:
    """The name, or the first numbered one like it that is free."""
    names = itertools.chain([name], (name.with_name(f"{name.name}-{n}") for n in itertools.count(2)))
    return next(path for path in names if not path.exists())


def demo(
    out: Path,
    experiment: Path | None,
    settings: Mapping[str, Any] | None = None,
    engine: str | Engine = "local",
) -> str:
    """Returns what to print."""
    refuse_other_files(out)
    started = time.perf_counter()
    run = train(experiment, out=out, settings=settings, engine=engine)
    status, target = run.status(), Target(clients=[run.folder.settings.scenario.client])
    training = time.perf_counter() - started
    panel = Panel(Retrainer(run.folder), Material(run.folder, [target]), run.model(), quick=True)
    started = time.perf_counter()
    retrained = Retrainer(run.folder, engine).train([target])  # timed alone, on the same engine as the erasure
    retraining = time.perf_counter() - started
    old_curve, receipt = panel.curve(run.folder), run.forget(target.clients)
    erasure = Cost(seconds=receipt.seconds, client_rounds=receipt.client_rounds)
    after = panel.judge(
        str(receipt.method), run.model(), cost=erasure, receipts=[receipt], curve=panel.curve(run.folder)
    )
    study = Study(target=str(target), scenario="backdoor", seeds=[panel.seed([after], old_curve)])
    write_report(study, run.path / REPORT)
    assert panel.before
    rows = [
        _row("before", panel.before, training, None),
        _row(f"after {receipt.method}", after, receipt.seconds or 0, receipt.client_work),
        _row("retraining", panel.judge("retrain", retrained), retraining, 1),
    ]
    return "\n".join([
        f"Of {len(status.clients)} clients, {target} planted a backdoor, and was then forgotten.",
        "",
        tables.as_text([["", "accuracy", "backdoor", "KL", "seconds", "client work", ""], *rows]),
        "",
        "KL is the distance from the retrained model's outputs, on the forgotten client's rows.",
        *wording.verdict(study),
        f"Receipt {receipt.id} ({receipt.guarantee}), {REPORT} and the run are in {run.path}",
    ])  # fmt: skip


def _row(name: str, trial: Trial, seconds: float, work: float | None) -> list[str]:
    accuracy, backdoor, kl = (trial.findings[measure].value for measure in ("test_accuracy", "lesson", "kl"))
    return [
        name,
        f"{accuracy:.1%}",
        f"{backdoor:.1%}",
        f"{kl:.4f}",
        f"{seconds:.2f}",
        f"{work:.0%}" if work else "",
        "",
    ]
