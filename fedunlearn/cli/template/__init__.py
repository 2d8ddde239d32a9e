"""The project that `fedunlearn new` writes: the `.in` files beside this one, and a little data."""

import csv
import io
import re
from importlib import resources
from pathlib import Path
from string import Template

import tomli_w

from fedunlearn.errors import Refused
from fedunlearn.settings.definition import Settings

CLIENTS = ("north", "east", "south", "west")
NEW_PATIENTS = 9


def write_project(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise Refused(f"{folder} is a file. Name a new or empty folder.")
    if folder.exists() and (names := [path.name for path in folder.iterdir() if path.name != ".git"]):
        raise Refused(f"{folder} already holds other files, such as {min(names)}. Name a new or empty folder.")
    for name, text in (_sources(folder.resolve()) | _data()).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8", newline="")


def _sources(folder: Path) -> dict[str, str]:
    words = re.findall(r"[a-z][a-z0-9]*", folder.name.lower())
    values = {
        "name": "-".join(words)[:32].strip("-") or "federation",  # all that Flower allows
        "home": tomli_w.dumps({"home": str(folder)}).strip(),
        "settings": "\n".join(f'{key} = ""' for key in Settings().dotted()),
    }
    return {
        file.name.removesuffix(".in").replace("dot-", "."): Template(file.read_text("utf-8")).substitute(values)
        for file in resources.files(__name__).iterdir()
        if file.name.endswith(".in")
    }


def _data() -> dict[str, str]:
    from sklearn.datasets import load_breast_cancer

    data = load_breast_cancer()
    header = ["patient", *data.feature_names, "diagnosis"]
    rows = [[f"P{n:03}", *x, data.target_names[y]] for n, (x, y) in enumerate(zip(data.data, data.target, strict=True))]
    known, new = rows[:-NEW_PATIENTS], rows[-NEW_PATIENTS:]
    files = {f"data/{name}.csv": _csv([header, *known[n :: len(CLIENTS)]]) for n, name in enumerate(CLIENTS)}
    return files | {"new-patients.csv": _csv([row[:-1] for row in [header, *new]])}


def _csv(rows: list[list[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()
