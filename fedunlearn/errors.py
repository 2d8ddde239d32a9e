"""The errors that users see. Each message names the cause and, where there is one, the cure."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


class FedUnlearnError(Exception):
    """Work that was started could not be finished. The last good state is kept."""


class Damaged(FedUnlearnError):
    """What is stored is not what was written."""


class Refused(FedUnlearnError):
    """Bad input, or a request that cannot be done on this run. Nothing was changed."""


class NotFound(Refused):
    """The client, class or request that was named does not exist."""


class Malformed(Refused):
    """The request makes no sense on any run."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing where none is near.

    >>> suggest("st-marys", ["st-mary", "royal"])
    ' Did you mean "st-mary"?'
    """
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f' Did you mean "{nearest[0]}"?' if nearest else ""


def first_problem(problems: Sequence[Mapping[str, Any]]) -> str:
    """Put the first of pydantic's validation errors into words.

    >>> first_problem([{"loc": ("sites", 0), "msg": "Value error, too long"}])
    'sites.0: too long'
    """
    where = ".".join(map(str, problems[0]["loc"])).encode(errors="backslashreplace").decode()
    return f"{where}{': ' * bool(where)}{problems[0]['msg'].removeprefix('Value error, ')}"
