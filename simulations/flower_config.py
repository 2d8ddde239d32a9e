"""`make settings`: write the demo's settings into `pyproject.toml`. Flower takes only keys declared there."""

import json
from pathlib import Path

from fedunlearn.settings import loading
from fedunlearn.simulations.demo import EXPERIMENT

MARK = "# The rest of this table is the demo's settings, as `make settings` writes them.\n"


def updated(pyproject: str) -> str:
    """Write the settings between the mark and the next table. Flower has no lists and no `None`, so those are text."""
    before, _, rest = pyproject.partition(MARK)
    values = loading.load(EXPERIMENT, {}, None, None).settings.dotted()
    texts = {key: ",".join(map(str, v or ())) for key, v in values.items() if v is None or isinstance(v, tuple)}
    lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in (values | texts).items())
    return before + MARK + lines + rest[rest.index("\n[") :]


if __name__ == "__main__":
    path = Path("pyproject.toml")
    path.write_text(updated(path.read_text()))
