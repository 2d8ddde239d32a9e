"""`fedunlearn new`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument


def new(folder: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")]) -> None:
    """Write a small project, with sample data, to put your own data and model in."""
    from fedunlearn.cli.template import write_project

    write_project(folder)
    print(
        f"Wrote a project to {folder}. Its README.md says what to change. To run it as it is:\n\n"
        f"  cd {shlex.quote(str(folder))}\n"
        "  fedunlearn train experiment.toml --out runs/first\n"
        "  fedunlearn forget runs/first --client north"
    )
