"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

RunPath = Annotated[Path, Argument(metavar="RUN", help="A run folder.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
EngineName = Annotated[str, Option(metavar="local|ray", help="Where simulated clients run.")]
