"""The commands that check whether forgetting worked: `demo`, `audit`, `compare` and `verify`."""

import sys
from contextlib import redirect_stdout
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import fedunlearn
from fedunlearn.cli.options import EngineName, Json, Overrides, RunPath, Subjects, SubjectsFile, overrides, people

if TYPE_CHECKING:
    from fedunlearn.serving.verification import Claim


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
    from fedunlearn.core.metrics import in_a_line
    from fedunlearn.evaluation import tables, wording
    from fedunlearn.evaluation.results import Study

    with redirect_stdout(sys.stderr):
        found = fedunlearn.Run(run, engine).audit(report)
    if not isinstance(found, Study):
        lines = [f"on held-out rows: {in_a_line(found.metrics) or 'not measured'}"]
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
    path: Annotated[Path, Argument(metavar="RUN|RECEIPT.json|CERTIFICATE.html")],
    public_key: Annotated[Path | None, Option(metavar="FILE", help="[default: the run's own]")] = None,
    head: Annotated[str | None, Option(metavar="HASH", help="A head from before, which must be in the chain.")] = None,
    recompute: Annotated[
        bool, Option("--recompute", help="Redo what the server can redo alone, and compare bytes.")
    ] = False,
    subject: Subjects = None,
    subjects: SubjectsFile = None,
    samples: Annotated[Path | None, Option(metavar="FILE", help="Record ids that a receipt must name.")] = None,
    id_key: Annotated[Path | None, Option(metavar="FILE", help="The key of those ids. [default: the run's]")] = None,
    json: Json = False,
) -> None:
    """Check a run, a receipt or a certificate, and whom it is about. Exits with 1 where a check fails."""
    from fedunlearn.serving import verification
    from fedunlearn.storage import receipts
    from fedunlearn.storage.folder import RunFolder

    claim = _claim(path, people(subject, subjects), samples, id_key)
    if not path.is_file() and recompute:
        verdict = fedunlearn.Run(path).verify(public_key, head, recompute, claim)
    elif not path.is_file():  # the folder is read directly, which spares the import of torch
        verdict = verification.verify_run(RunFolder(path), public_key, head, claim)
    elif public_key:
        verdict = verification.verify_receipt(path, receipts.public_key(public_key), claim)
    else:
        raise fedunlearn.Refused(f"a lone receipt needs --public-key: its run's {receipts.PUBLIC_KEY}.")
    if json:
        print(verdict.model_dump_json())
    elif verdict.ok:
        counts = f"Verified. Receipts: {verdict.receipts}. Files: {verdict.files}."
        print(counts, *(f"  {check}" for check in verdict.checked), f"head  {verdict.head}", sep="\n")
    if not verdict.ok:
        raise fedunlearn.FedUnlearnError("verification failed:\n  " + "\n  ".join(verdict.problems))


def _claim(path: Path, subjects: list[str] | None, samples: Path | None, id_key: Path | None) -> Claim | None:
    from fedunlearn.serving.verification import Claim
    from fedunlearn.settings.record_ids import read_ids
    from fedunlearn.storage.folder import RunFolder
    from fedunlearn.storage.key_files import ID_KEY, read_id_key

    if subjects and samples:
        raise fedunlearn.Refused("name subjects or samples, not both.")
    if not (ids := read_ids(samples) if samples else subjects):
        return None
    if path.is_file() and not id_key:
        raise fedunlearn.Refused(f"checking whom a lone receipt is about needs --id-key: its run's {ID_KEY.name}.")
    return Claim(ids, "record" if samples else "subject", read_id_key(id_key) if id_key else RunFolder(path).id_key())
