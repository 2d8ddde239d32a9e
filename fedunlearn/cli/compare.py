"""`fedunlearn compare`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fedunlearn
from fedunlearn.cli.options import Json, Overrides, overrides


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
        print(
            tables.as_text(tables.summary(study)),
            "",
            *wording.verdict(study),
            f"The report is {out / 'report.html'}",
            sep="\n",
        )
