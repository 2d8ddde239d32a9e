"""`fedunlearn forget`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from fedunlearn.cli.options import EngineName, Json, RunOrUrl, open_federation
from fedunlearn.cli.receipt import show


def forget(
    run: RunOrUrl,
    client: Annotated[list[str] | None, Option(metavar="ID", help="A client to forget. May repeat.")] = None,
    samples: Annotated[Path | None, Option(metavar="FILE", help="Only these rows of it: a record id a line.")] = None,
    label: Annotated[str | None, Option("--class", metavar="LABEL", help="A class to forget.")] = None,
    transfer_rows: Annotated[Path | None, Option(metavar="FILE", help="Rows of a purge run's transfer set.")] = None,
    method: Annotated[str | None, Option(help="lmcleaner, fedup, purge or retrain.")] = None,
    effort: Annotated[
        float | None, Option(help="The most client work, as a share of retraining's. [default: 0.2]")
    ] = None,
    replay: Annotated[int | None, Option(help="Last rounds that everyone runs again. 0 asks no client.")] = None,
    curvature: Annotated[str | None, Option(help="probe, secant, or ggn, diag, low_rank, exact.")] = None,
    hold: Annotated[bool, Option("--hold", help="Keep the old state until `commit`, so `restore` can undo.")] = False,
    epsilon: Annotated[float | None, Option(help="Have lmcleaner add noise for (ε, δ)-unlearning.")] = None,
    delta: Annotated[float | None, Option(help="The δ of that noise. [default: 1e-5]")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Report the work, and change nothing.")] = False,
    engine: EngineName = "local",
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
    json: Json = False,
) -> None:
    """Take clients, rows or a class out of the model, and print the signed receipt."""
    from fedunlearn.ledger.ask import Ask
    from fedunlearn.settings.record_ids import read_ids

    ask = Ask.checked(
        clients=client or None, samples=samples and read_ids(samples), label=label,
        transfer_rows=transfer_rows and read_ids(transfer_rows),
        method=method, effort=effort, replay=replay, curvature=curvature, hold=hold,
        epsilon=epsilon, delta=delta, dry_run=dry_run,
    )  # fmt: skip
    with redirect_stdout(sys.stderr):  # users' models and Ray may print
        federation = open_federation(run, engine)
        if not (yes or dry_run or hold) and sys.stdin.isatty():
            plan = federation.submit(ask.model_copy(update={"dry_run": True}))
            if plan.state == "dry-run" and plan.guarantee != "suppressed":
                question = f"Erase {plan.target} with {plan.method}? This cannot be undone."
                typer.confirm(" ".join([question, *(plan.qualifications or ())]), abort=True, err=True)
        receipt = federation.answer(ask)
    show(receipt, json)
