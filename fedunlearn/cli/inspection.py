"""The `inspect` command."""

import os
from dataclasses import asdict
from json import dumps
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedunlearn.cli.options import Json, Overrides, overrides
from fedunlearn.errors import Refused


def inspect(
    data: Annotated[str, Argument(help="A data file, or a folder of them.")],
    out: Annotated[Path | None, Option(metavar="FILE", help="A new experiment file to write.")] = None,
    settings: Overrides = None,
    json: Json = False,
) -> None:
    """Show what each column would be used for, and write the [data] settings to edit."""
    import tomli_w

    from fedunlearn.data import inspection, overview
    from fedunlearn.settings import loading
    from fedunlearn.settings.data import is_path

    if out and (out.exists() or not out.parent.is_dir()):
        raise Refused(f"cannot write {out}. Name a new file in a folder that exists.")
    experiment = loading.load(None, overrides(settings) | {"data.source": data}, None, Path.cwd())
    found = inspection.inspect(experiment.settings, experiment.home)
    start = (out.parent if out else Path.cwd()).resolve()
    paths = {key: value for key, value in found.settings.items() if f"data.{key}" in loading.PATHS and is_path(value)}
    stated = found.settings | {key: os.path.relpath(path, start) for key, path in paths.items()}
    notes = [
        f"{found.rows:,} rows" + f" in {found.files:,} files" * (found.files > 1),
        "",
        *overview.lines(found.columns),
    ]
    notes += ["", f"Not ready to train: {overview.printable(found.problem)}"] if found.problem else []
    text = "".join(f"# {note}".rstrip() + "\n" for note in notes) + "\n" + tomli_w.dumps({"data": stated})
    if out:
        out.write_text(text, encoding="utf-8")
    print(dumps(asdict(found) | {"settings": stated}) if json else text.rstrip())
