"""The errors that bad input raises."""

import difflib
from collections.abc import Iterable


class FedUnlearnError(Exception):
    """Work that was started could not be finished. The last good state is kept."""


class Refused(FedUnlearnError):
    """Bad input, or a request that cannot be done on this run. Nothing was changed."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing where none is near.

    >>> suggest("st-marys", ["st-mary", "royal"])
    ' Did you mean "st-mary"?'
    """
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f' Did you mean "{nearest[0]}"?' if nearest else ""
