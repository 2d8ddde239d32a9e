"""The errors that users see. Each message names the cause and, where there is one, the cure."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedunlearn.standalone.errors import FedUnlearnError, Refused, suggest

__all__ = ["Damaged", "FedUnlearnError", "Malformed", "NotFound", "Refused", "first_problem", "suggest"]


class Damaged(FedUnlearnError):
    """What is stored is not what was written."""


class NotFound(Refused):
    """The client, class or request that was named does not exist."""


class Malformed(Refused):
    """The request makes no sense on any run."""


def first_problem(problems: Sequence[Mapping[str, Any]]) -> str:
    """Put the first of pydantic's validation errors into words.

    >>> first_problem([{"loc": ("sites", 0), "msg": "Value error, too long"}])
    'sites.0: too long'
    """
    where = ".".join(map(str, problems[0]["loc"])).encode(errors="backslashreplace").decode()
    return f"{where}{': ' * bool(where)}{problems[0]['msg'].removeprefix('Value error, ')}"
