"""`fedunlearn audit`."""

import json as json_module
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Option

import fedunlearn
from fedunlearn.cli.options import EngineName, Json, RunPath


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
        print(json_module.dumps(seed.pop("trials")[0] | seed | {"target": found.target, "notes": found.notes}))
    else:
        print(*wording.verdict(found), "", tables.as_text(tables.findings(found.seeds[0].trials[0])), sep="\n")
