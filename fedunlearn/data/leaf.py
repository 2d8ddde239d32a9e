"""The JSON files of the LEAF benchmark, which hold each user's rows under that user's name."""

import json
import re
from pathlib import Path
from typing import Any

import pyarrow as pa

from fedunlearn.errors import Refused
from fedunlearn.settings.data import Data
from fedunlearn.standalone.columns import from_arrow
from fedunlearn.standalone.table import Contents

OWNER = "user"
START = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"(users|num_samples|user_data|hierarchies)"')


def is_leaf(path: Path) -> bool:
    """Say whether a file starts with one of LEAF's keys."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(START.match(file.read(1024)))


def read_leaf(path: Path, data: Data) -> Contents:
    """Read a file as a table of the columns `x`, `label` and `user`. A row of several texts gives `x1`, `x2`, ..."""
    try:
        users = json.loads(path.read_bytes())["user_data"]
        rows = [(x, y, user) for user, own in users.items() for x, y in zip(own["x"], own["y"], strict=True)]
        x, y, owners = ([row[part] for row in rows] for part in range(3))
        cells = pa.table(_inputs(x) | {"label": y} | ({OWNER: owners} if data.owner_column else {}))
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise Refused(
            f'cannot read {path} as LEAF\'s JSON, whose "user_data" gives each user an "x" and a "y" of one length '
            f"({type(error).__name__}: {error}). Save other tables as JSON Lines, in a .jsonl file."
        ) from None
    return Contents(from_arrow(str(path), cells, data))


def _inputs(x: list[Any]) -> dict[str, Any]:
    if x and isinstance(x[0], list) and all(isinstance(value, str) for value in x[0]):
        return {f"x{number}": list(column) for number, column in enumerate(zip(*x, strict=True), 1)}
    return {"x": x}
