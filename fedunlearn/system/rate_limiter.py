"""A limit on how often another machine can make something happen."""

import time
from dataclasses import dataclass, field


@dataclass
class RateLimiter:
    """Allows `count` events at once, and as many again in each span of `seconds`.

    >>> limiter = RateLimiter(count=2, seconds=600)
    >>> limiter.take(), limiter.take(), limiter.take(), limiter.refused
    (True, True, False, 1)
    """

    count: int
    seconds: float
    refused: int = 0
    """How many events in a row have been refused."""
    _spent: float = 0.0
    _at: float = field(default_factory=time.monotonic)

    def take(self) -> bool:
        now = time.monotonic()
        self._spent, self._at = max(0.0, self._spent - (now - self._at) * self.count / self.seconds), now
        allowed = self._spent + 1 <= self.count
        self._spent, self.refused = self._spent + allowed, 0 if allowed else self.refused + 1
        return allowed
