"""The engines by name."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from fedunlearn.errors import Refused
from fedunlearn.ledger.folder import RunFolder
from simulations.engines.actors import ray_grid
from simulations.engines.local import local_grid
from strategies.grid import ClientGrid

Engine = Callable[[RunFolder], AbstractContextManager[ClientGrid]]

ENGINES: dict[str, Engine] = {"local": local_grid, "ray": ray_grid}


def find(engine: str | Engine) -> Engine:
    if not isinstance(engine, str):
        return engine
    if engine not in ENGINES:
        raise Refused(f'unknown engine "{engine}". The engines are {", ".join(ENGINES)}.')
    return ENGINES[engine]
