"""The demo: train with a client that plants a backdoor, forget it, and compare with retraining."""

import itertools
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedunlearn.ledger.folder import refuse_other_files
from simulations.comparison import Yardstick
from simulations.engines.table import Engine
from simulations.training import train

EXPERIMENT = Path(__file__).parent / "experiments" / "digits-backdoor.toml"
TOOK_HOLD = 0.1
"""How far above the retrain's rate a backdoor must succeed for its removal to show anything."""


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
    """Returns the report."""
    refuse_other_files(out)
    started = time.perf_counter()
    run = train(experiment, out=out, settings=settings, engine=engine)
    seconds, before = time.perf_counter() - started, run.model()
    yardstick, client = Yardstick(run.folder.brief, engine), run.folder.settings.scenario.client
    receipt, status = run.forget(client), run.status()
    rows = {
        "before": (yardstick.score(before), seconds, status.rounds),
        f"after {receipt.method}": (yardstick.score(run.model()), receipt.seconds, receipt.client_rounds),
        "retraining": (yardstick.score(yardstick.reference), yardstick.seconds, status.rounds),
    }
    lines = [
        f'{len(status.clients)} clients trained for {status.rounds} rounds. Client "{client}" planted a backdoor, '
        "and was then forgotten.",
        "",
        f"{'':16}{'accuracy':>10}{'backdoor':>10}{'KL':>9}{'seconds':>9}{'rounds':>8}",
        *(
            f"{name:16}{s.accuracy:10.1%}{s.backdoor:10.1%}{s.kl:9.4f}{took:9.2f}{rounds:8}"
            for name, (s, took, rounds) in rows.items()
        ),
        "",
        "KL is the distance from the retrained model's outputs, on the forgotten client's rows.",
    ]
    if rows["before"][0].backdoor < rows["retraining"][0].backdoor + TOOK_HOLD:
        lines.append("The backdoor did not take hold with these settings, so its column shows little.")
    return "\n".join([*lines, f"Receipt {receipt.id} ({receipt.guarantee}) and the run are in {run.path}"])
