"""The global random generators of Python, NumPy and torch, which users' code draws from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from fedunlearn.core.tensors import seeded


@contextmanager
def all_seeded(seed: int) -> Iterator[None]:
    """Seed all three for as long as the block lasts."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32)[::-1] if seed >= 2**32 else seed)
    try:
        with seeded(seed % 2**63):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
