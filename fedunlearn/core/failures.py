"""Why a client gave no usable reply."""

from collections.abc import Mapping
from enum import IntEnum

from fedunlearn.core.limits import MAX_REASON_LENGTH
from fedunlearn.errors import FedUnlearnError


class Cause(IntEnum):
    """The kinds of failure. Over Flower each travels as an error's code, and the first two are Flower's own."""

    OTHER = 0
    CODE_RAISED = 2
    BAD_DATA = 100
    NO_ROWS = 101
    UNKNOWN_ROWS = 102
    """A request names rows that the client does not have, so it is void."""
    DIVERGED = 103
    """The weights are at fault, and not the client."""
    NO_BUDGET = 110
    """The client's privacy limits do not allow the work."""


UNQUOTED = {
    Cause.BAD_DATA: "its data cannot be used, as was logged at the time",
    Cause.CODE_RAISED: "its code raised an error, as was logged at the time",
}
"""What is kept of the failures whose own words may quote a client's rows."""


class Failure(FedUnlearnError):
    """A client's failure at a task. A handler raises it, and a backend returns it in place of the reply."""

    def __init__(self, message: str, cause: Cause = Cause.OTHER) -> None:
        super().__init__(message[:MAX_REASON_LENGTH])
        self.cause = cause

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        """Describe whatever a handler raised."""
        if isinstance(error, FedUnlearnError):
            return cls(str(error), error.cause if isinstance(error, Failure) else Cause.OTHER)
        return cls(f"{type(error).__name__}: {error}", Cause.CODE_RAISED)

    @property
    def reason(self) -> str:
        """The words that may be stored and signed. The message itself may quote rows, and is only ever shown."""
        return UNQUOTED.get(self.cause, str(self))


def first_reason(failed: Mapping[str, Failure], quote: bool = False) -> str:
    """Name the first client that failed, and why. With `quote`, use its own words.

    >>> first_reason({"3": Failure("no reply"), "4": Failure("no reply")})
    'client "3": no reply (and 1 more)'
    """
    client, failure = next(iter(failed.items()))
    more = f" (and {len(failed) - 1} more)" * (len(failed) > 1)
    return f'client "{client}": {(str(failure) if quote else failure.reason).rstrip(".")}{more}'
