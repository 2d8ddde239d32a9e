"""The commands that check whether forgetting worked: `demo`, `audit`, `compare` and `verify`."""

import sys
from contextlib import redirect_stdout
from json import dumps
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fedunlearn
from fedunlearn.cli.options import EngineName, Json, Overrides, RunPath, overrides


def demo(out: Annotated[Path | None, Option(help="The run folder to make. [default: runs/demo]")] = None) -> None:
    """Train with a client that plants a backdoor, forget it, and compare with retraining."""
    from fedunlearn.simulations import demo as simulation

    print(simulation.demo(out or simulation.unused(Path("runs/demo")), simulation.EXPERIMENT))


def audit(
    run: RunPath,
    report: Annotated[Path | None, Option(metavar="FILE", help="Also write an HTML report.")] = None,
    engine: EngineName = "local",
    json: Json = False,
) -> None:
    """Retrain without what was forgotten, and say whether the served model can be told from the result."""
    from fedunlearn.evaluation import tables, wording
    from fedunlearn.evaluation.results import Study

    with redirect_stdout(sys.stderr):
        found = fedunlearn.Run(run, engine).audit(report)
    if not isinstance(found, Study):
        lines = [f"accuracy on held-out rows: {'not measured' if found.accuracy is None else f'{found.accuracy:.1%}'}"]
        lines += [f"request {request}: {figures}" for request, figures in found.checks.items()]
        print(found.model_dump_json() if json else "\n".join([found.note, *lines]))
    elif json:
        (seed,) = found.model_dump(mode="json")["seeds"]
        print(dumps(seed.pop("trials")[0] | seed | {"target": found.target, "notes": found.notes}))
    else:
        print(*wording.verdict(found), "", tables.as_text(tables.findings(found.seeds[0].trials[0])), sep="\n")


def compare(
    out: Annotated[Path, Option(metavar="DIR", help="The folder to make, or to go on in.")],
    experiment: Annotated[Path | None, Argument(help="A TOML file of settings, with a scenario.")] = None,
    methods: Annotated[str, Option(metavar="a,b", help="Names, or module:Class. [default: all that apply]")] = "",
    seeds: Annotated[int, Option(help="How many.")] = 3,
    settings: Overrides = None,
    shadows: Annotated[int, Option(help="Shadow runs for U-LiRA, a slow membership attack.")] = 0,
    engine: Annotated[str, Option(metavar="ray|local", help="Seeds in parallel, or one after another.")] = "ray",
    json: Json = False,
) -> None:
    """Forget the scenario's target by each method, and measure each against retraining."""
    from fedunlearn.core.section import comma_list
    from fedunlearn.evaluation import tables, wording

    with redirect_stdout(sys.stderr):
        study = fedunlearn.compare(
            experiment,
            out=out,
            methods=comma_list(methods),
            seeds=seeds,
            settings=overrides(settings),
            shadows=shadows,
            engine=engine,
        )
    if json:
        print(study.model_dump_json())
    else:
        lines = [tables.as_text(tables.summary(study)), "", *wording.verdict(study)]
        print(*lines, f"The report is {out / 'report.html'}", sep="\n")


def verify(
    path: Annotated[Path, Argument(metavar="RUN|RECEIPT.json")],
    public_key: Annotated[Path | None, Option(metavar="FILE", help="[default: the run's own]")] = None,
    head: Annotated[str | None, Option(metavar="HASH", help="A head from before, which must be in the chain.")] = None,
    recompute: Annotated[
        bool, Option("--recompute", help="Redo what the server can redo alone, and compare bytes.")
    ] = False,
    json: Json = False,
) -> None:
    """Check a run's receipts and stored files, or one receipt. Exits with 1 where a check fails."""
    from fedunlearn.serving import verification
    from fedunlearn.storage import receipts

    if not path.is_file():
        verdict = fedunlearn.Run(path).verify(public_key, head, recompute)
    elif public_key:
        verdict = verification.verify_receipt(path, receipts.public_key(public_key))
    else:
        raise fedunlearn.Refused(f"a lone receipt needs --public-key: its run's {receipts.PUBLIC_KEY}.")
    if json:
        print(verdict.model_dump_json())
    elif verdict.ok:
        print(f"Verified. Receipts: {verdict.receipts}. Files: {verdict.files}.\nhead  {verdict.head}")
    if not verdict.ok:
        raise fedunlearn.FedUnlearnError("verification failed:\n  " + "\n  ".join(verdict.problems))
