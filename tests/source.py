"""The product's source files, parsed."""

import ast
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = ("fedunlearn", "strategies", "clients", "simulations")


@cache
def sources():
    paths = sorted({path.resolve() for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")})
    return [(path.relative_to(ROOT), ast.parse(path.read_bytes())) for path in paths]
