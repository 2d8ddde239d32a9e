"""The backends, by the names that `--engine` gives them."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from fedunlearn.errors import Refused
from fedunlearn.simulations.backends.actors import ray_backend
from fedunlearn.simulations.backends.local import LocalBackend
from fedunlearn.storage.folder import RunFolder
from fedunlearn.strategies.backend import Backend

Engine = Callable[[RunFolder], AbstractContextManager[Backend]]

ENGINES: dict[str, Engine] = {"local": LocalBackend, "ray": ray_backend}


def find(engine: str | Engine) -> Engine:
    if not isinstance(engine, str):
        return engine
    if engine not in ENGINES:
        raise Refused(f'unknown engine "{engine}". The engines are {", ".join(ENGINES)}.')
    return ENGINES[engine]
