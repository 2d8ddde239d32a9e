"""The demo: train with a client that plants a backdoor, forget it, and compare with retraining."""

import itertools
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedunlearn.evaluation import tables, wording
from fedunlearn.evaluation.report.page import write_report
from fedunlearn.evaluation.results import Cost, Study, Trial
from fedunlearn.simulations.audit.reference_models import ReferenceModels
from fedunlearn.simulations.audit.retraining import Retrainer
from fedunlearn.simulations.audit.splits import EvalSplits
from fedunlearn.simulations.backends.table import Engine
from fedunlearn.simulations.training import train
from fedunlearn.storage.folder import REPORT, refuse_other_files
from fedunlearn.storage.request import Target

EXPERIMENT = Path(__file__).parent / "experiments" / "digits-backdoor.toml"


def unused(name: Path) -> Path:
    """Return the name, or the first numbered one like it that is free."""
    names = itertools.chain([name], (name.with_name(f"{name.name}-{n}") for n in itertools.count(2)))
    return next(path for path in names if not path.exists())


def demo(
    out: Path, experiment: Path | None, settings: Mapping[str, Any] | None = None, engine: str | Engine = "local"
) -> str:
    """Run the demo, and return what to print."""
    refuse_other_files(out)
    started = time.perf_counter()
    run = train(experiment, out=out, settings=settings, engine=engine)
    status, target = run.status(), Target(clients=[run.folder.settings.scenario.client])
    training = time.perf_counter() - started
    references = ReferenceModels(Retrainer(run.folder), EvalSplits(run.folder, [target]), run.model(), quick=True)
    started = time.perf_counter()
    retrained = Retrainer(run.folder, engine).train([target])  # timed alone, on the same engine as the erasure
    retraining = time.perf_counter() - started
    old_curve, receipt = references.curve(run.folder), run.forget(target.clients)
    erasure = Cost(seconds=receipt.seconds, client_rounds=receipt.client_rounds)
    curve = references.curve(run.folder)
    after = references.judge(str(receipt.method), run.model(), cost=erasure, receipts=[receipt], curve=curve)
    study = Study(target=str(target), scenario="backdoor", seeds=[references.seed([after], old_curve)])
    write_report(study, run.path / REPORT)
    assert references.before
    rows = [
        _row("before", references.before, training, None),
        _row(f"after {receipt.method}", after, receipt.seconds or 0, receipt.client_work),
        _row("retraining", references.judge("retrain", retrained), retraining, 1),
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
    share = f"{work:.0%}" if work else ""
    return [name, f"{accuracy:.1%}", f"{backdoor:.1%}", f"{kl:.4f}", f"{seconds:.2f}", share, ""]
