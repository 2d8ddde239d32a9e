"""Arguments that several commands take."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import fedunlearn

if TYPE_CHECKING:
    from fedunlearn.federation import Federation

RunPath = Annotated[Path, Argument(metavar="RUN", help="A run folder.")]
RunOrUrl = Annotated[str, Argument(metavar="RUN", help="A run folder, or a service's URL with FEDUNLEARN_TOKEN set.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
EngineName = Annotated[str, Option(metavar="local|ray", help="Where simulated clients run.")]


def is_url(run: str) -> bool:
    return run.startswith(("http://", "https://"))


def open_federation(run: str, engine: str = "local") -> "Federation":
    return fedunlearn.Client(run) if is_url(run) else fedunlearn.Run(run, engine)
