"""A limit on the lines of the log that another machine can cause."""

import math
import time
from dataclasses import dataclass


@dataclass
class Ration:
    """
    >>> ration = Ration(lines=2)
    >>> ration.take(), ration.take(), ration.take()
    (True, True, False)
    """

    lines: int
    seconds: float = 600.0
    _taken: int = 0
    _ends: float = -math.inf

    def take(self) -> bool:
        if (now := time.monotonic()) >= self._ends:
            self._taken, self._ends = 0, now + self.seconds
        self._taken += 1
        return self._taken <= self.lines

    @property
    def just_ran_out(self) -> bool:
        return self._taken == self.lines + 1
