"""The global generators of `random`, NumPy and torch, from which users' code draws."""

import random
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from fedunlearn.core import tensors


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed them all, and put them back after."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with tensors.seeded(seed):
            reseed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def privately_seeded(seed: bytes | None = None) -> Iterator[None]:
    """Seed them all from a secret, or else afresh. NumPy's, which Flower draws noise from, gets all of its bits."""
    secret = seed or secrets.token_bytes(32)
    with seeded(int.from_bytes(secret[:7])):
        np.random.seed(np.frombuffer(secret, np.uint32))
        yield


def reseed(seed: int) -> None:
    """Seed them again, inside `seeded`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def state() -> tuple[object, ...]:
    """Give a value that changes whenever any of them is drawn from."""
    _, key, *rest = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), *rest, torch.get_rng_state().numpy().tobytes()
