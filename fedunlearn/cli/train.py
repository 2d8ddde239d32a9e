"""`fedunlearn train`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import fedunlearn
from fedunlearn.cli.options import EngineName, Json
from fedunlearn.cli.status import show


def train(
    out: Annotated[Path, Option(metavar="RUN", help="The run folder to make, resume or extend.")],
    experiment: Annotated[Path | None, Argument(help="A TOML file of settings.")] = None,
    settings: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a setting.")] = None,
    engine: EngineName = "local",
    json: Json = False,
) -> None:
    """Train a federation, or go on with one."""
    overrides = dict(map(key_and_value, settings or []))
    with redirect_stdout(sys.stderr):  # users' models and Ray may print
        run = fedunlearn.train(experiment, out=out, settings=overrides, engine=engine)
    show(run.status(), json)


def key_and_value(setting: str) -> tuple[str, str]:
    """
    >>> key_and_value("local.lr=0.1"), key_and_value('exclude = "3"')
    (('local.lr', '0.1'), ('exclude', '3'))
    """
    key, equals, value = (part.strip() for part in setting.partition("="))
    if not equals:
        raise fedunlearn.Refused(f'--set takes KEY=VALUE, not "{setting}".')
    return key, value[1:-1] if len(value) > 1 and value[0] == value[-1] == '"' else value
