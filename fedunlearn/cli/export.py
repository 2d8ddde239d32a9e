"""`fedunlearn export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

import fedunlearn
from fedunlearn.cli.options import RunPath


def export(run: RunPath, file: Annotated[Path, Argument(help="A .safetensors or .pt2 file to write.")]) -> None:
    """Write the served model as weights, or as a program that plain torch loads."""
    fedunlearn.Run(run).export(file)
    print(f"Wrote {file}.")
