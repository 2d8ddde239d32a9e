"""Which clients a round picks."""

from functools import lru_cache

from fedunlearn.core import seeding

_keys = lru_cache(maxsize=2)(seeding.keys_for)


def pick(roster: tuple[str, ...], fraction: float, seed: int, number: int) -> list[str]:
    """Draw a round's clients from the whole roster, so that one who is left out is not replaced by another.

    >>> pick(("a", "b", "c", "d"), 0.5, seed=0, number=1) == pick(("d", "c", "b", "a"), 0.5, seed=0, number=1)
    True
    """
    picked = seeding.first(_keys(roster), cohort_size(len(roster), fraction), seed, "pick", number)
    return sorted(roster[position] for position in picked)


def cohort_size(clients: int, fraction: float) -> int:
    return max(1, round(fraction * clients))
