"""`fedunlearn predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fedunlearn
from fedunlearn.cli.options import RunPath


def predict(
    run: RunPath,
    data: Annotated[str, Argument(help="A data file. Labels are not needed.")],
    out: Annotated[Path, Option(metavar="FILE", help="An .npy or .csv file to write.")],
) -> None:
    """Write the served model's class probabilities for each row."""
    rows, classes = fedunlearn.Run(run).predict(data, out).shape
    print(f"Wrote {rows} rows of {classes} probabilities to {out}.")
