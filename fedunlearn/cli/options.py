"""The arguments that several commands take."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import fedunlearn

if TYPE_CHECKING:
    from fedunlearn.service.federation import Federation

RunPath = Annotated[Path, Argument(metavar="RUN", help="A run folder.")]
RunOrUrl = Annotated[str, Argument(metavar="RUN", help="A run folder, or a service's URL with FEDUNLEARN_TOKEN set.")]
RequestId = Annotated[str, Argument(help="As its receipt and `status` show it.")]
Overrides = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a setting.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Clients = Annotated[list[str] | None, Option("--client", metavar="ID", help="A client. May repeat.")]
Samples = Annotated[Path | None, Option(metavar="FILE", help="Only these rows of it: a record id a line.")]
Subjects = Annotated[
    list[str] | None, Option("--subject", metavar="ID", help="A person, wherever they are. May repeat.")
]
SubjectsFile = Annotated[Path | None, Option("--subjects", metavar="FILE", help="People: an id a line.")]
ClassLabel = Annotated[str | None, Option("--class", metavar="LABEL", help="A class.")]
EngineName = Annotated[str, Option(metavar="local|ray", help="Where simulated clients run.")]


def is_url(run: str) -> bool:
    return run.startswith(("http://", "https://"))


def open_federation(run: str, engine: str = "local", app: Path | None = None) -> Federation:
    if app and is_url(run):
        raise fedunlearn.Refused("--app starts an app that has finished, so it takes a run folder and not a URL.")
    return fedunlearn.Client(run) if is_url(run) else fedunlearn.Run(run, engine, app)


def people(subjects: list[str] | None, file: Path | None) -> list[str] | None:
    from fedunlearn.settings.record_ids import read_subjects

    return [*(subjects or ()), *(read_subjects(file) if file else ())] or None


def overrides(settings: list[str] | None) -> dict[str, str]:
    return dict(map(key_and_value, settings or []))


def key_and_value(setting: str) -> tuple[str, str]:
    """Split one `--set` argument, and take any quotes off its value.

    >>> key_and_value("local.lr=0.1"), key_and_value('exclude = "3"')
    (('local.lr', '0.1'), ('exclude', '3'))
    """
    key, equals, value = (part.strip() for part in setting.partition("="))
    if not equals:
        raise fedunlearn.Refused(f'--set takes KEY=VALUE, not "{setting}".')
    return key, value[1:-1] if len(value) > 1 and value[0] == value[-1] == '"' else value
