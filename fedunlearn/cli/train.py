"""`fedunlearn train`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fedunlearn
from fedunlearn.cli.options import EngineName, Json, Overrides, overrides
from fedunlearn.cli.status import show

PROJECT = Path("experiment.toml")


def train(
    out: Annotated[Path, Option(metavar="RUN", help="The run folder to make, resume or extend.")],
    experiment: Annotated[
        Path | None, Argument(help="A TOML file of settings. [default: experiment.toml, if here]")
    ] = None,
    settings: Overrides = None,
    engine: EngineName = "local",
    json: Json = False,
) -> None:
    """Train a federation, or go on with one."""
    from fedunlearn.storage.folder import is_run

    if experiment is None and not is_run(out) and PROJECT.is_file():
        experiment = PROJECT
    with redirect_stdout(sys.stderr):  # users' models and Ray may print
        run = fedunlearn.train(experiment, out=out, settings=overrides(settings), engine=engine)
    show(run.status(), json)
