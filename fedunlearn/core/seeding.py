"""Randomness as a function of names, never of list position or of what was drawn before.

Leaving a client or a row out therefore changes no other client's or row's draws.
"""

import hashlib
import json
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]
BLOCK = 2**13
"""Keys that are mixed at once, so that they stay in the processor's cache."""


def seed_for(*names: str | int) -> int:
    """Derive a 63-bit seed that stands for these names.

    >>> seed_for(0, "shuffle", "3") == seed_for(0, "shuffle", "3") != seed_for(0, "shuffle", 3)
    True
    """
    return int.from_bytes(hashlib.blake2b(json.dumps(names).encode(), digest_size=8).digest()) >> 1


def generator(*names: str | int) -> np.random.Generator:
    return np.random.default_rng(seed_for(*names))


def keys_for(ids: Iterable[str]) -> Keys:
    """Derive a number for each id, so that many can be drawn for at once."""
    digests = b"".join(hashlib.blake2b(name.encode(), digest_size=8).digest() for name in ids)
    return np.frombuffer(digests, dtype="<u8")


def mix(z: Keys) -> Keys:
    """Apply splitMix64's mixing function: each bit of a result depends on every bit of its input."""
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(z ^ (z >> np.uint64(31)))


def uniform(keys: Keys, *names: str | int) -> NDArray[np.float64]:
    """Draw a number from [0, 1) for each key."""
    return np.asarray((mix(keys + np.uint64(seed_for(*names))) >> np.uint64(11)) / 2.0**53)


def order(keys: Keys, *names: str | int) -> NDArray[np.intp]:
    """Shuffle keys so that any two stand in the same order, whichever others are present."""
    return np.argsort(uniform(keys, *names), kind="stable")


def first(keys: Keys, count: int, *names: str | int) -> NDArray[np.intp]:
    """Give the start of `order`. Of many keys, only those with a small draw are sorted.

    >>> keys = keys_for(map(str, range(50_000)))
    >>> first(keys, 20, "pick").tolist() == order(keys, "pick")[:20].tolist()
    True
    """
    if (share := 2 * (count + 16) / len(keys)) < 0.1:
        seed, bound, starts = np.uint64(seed_for(*names)), np.uint64(share * 2.0**64), range(0, len(keys), BLOCK)
        near = np.concatenate(
            [start + np.flatnonzero(mix(keys[start : start + BLOCK] + seed) < bound) for start in starts]
        )
        if len(near) >= count:
            return near[order(keys[near], *names)[:count]]
    return order(keys, *names)[:count]
