"""Categories as codes hashed from their names, so that no list of them is ever sent or kept."""

import contextlib
import hashlib
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .numbers import MISSING
from .schema import plain
from .table import distinct_texts

NARROW, WIDE = 24, 64
MAX_NARROW_CATEGORIES = 16
BOOLEANS = {"true": "1.0", "yes": "1.0", "false": "0.0", "no": "0.0"}


def width_for(distinct: int) -> int:
    """Choose a code's length. With more signs than categories, a linear layer can tell all the codes apart."""
    return NARROW if distinct <= MAX_NARROW_CATEGORIES else WIDE


def encode(column: pa.ChunkedArray, width: int) -> NDArray[Any]:
    """Encode each category as `width` signs, of length 2 in all. A missing one is all zeros."""
    texts, which = distinct_texts(column)
    names = [canonical(text) for text in texts]
    digests = b"".join(hashlib.blake2b(name.encode(), digest_size=WIDE // 8).digest() for name in names)
    bits = np.unpackbits(np.frombuffer(digests, np.uint8)).reshape(len(names), WIDE)[:, :width]
    codes = (bits.astype(np.float32) * 2 - 1) * np.float32(2 / width**0.5)
    codes[np.array([name in MISSING for name in names], bool)] = 0
    return np.asarray(codes[which])


def canonical(name: str) -> str:
    """Spell a category in one way, as one file may hold as text what another holds as a number.

    >>> canonical(" Ward  B"), canonical("2") == canonical("2.0"), canonical("TRUE") == canonical("1")
    ('ward b', True, True)
    """
    with contextlib.suppress(ValueError):
        return repr(float(name))
    return BOOLEANS.get(plain(name), plain(name))
