"""The curvature product from a model of it, with no client's help: the log's own, or that of the server's rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from fedunlearn.methods.lmcleaner.constants import SEGMENT
from fedunlearn.methods.lmcleaner.propagation import Response


class Responses(Protocol):
    """A source of `v ↦ (J - I) v`, where `J` is the Jacobian of a round of local training."""

    def known(self, rounds: range) -> bool:
        """Say whether there is anything to go on."""

    def during(self, segment: range) -> Callable[[int], Response]:
        """Give the response of each round in the segment."""


@dataclass
class Guesses:
    responses: Responses
    rounds: range
    total: Tensor | None = field(default=None, init=False)
    """The sum of the shifts so far: the part of the correction that rests on the curvature, not on the log."""
    _fitted: tuple[range, Callable[[int], Response]] | None = field(default=None, init=False)

    def shift(self, number: int, v: Tensor) -> Tensor:
        if self._fitted is None or number not in self._fitted[0]:
            segment = next(segment for segment in _segments(self.rounds) if number in segment)
            self._fitted = segment, self.responses.during(segment)
        shift = self._fitted[1](number)(v)
        self.total = shift if self.total is None else self.total + shift
        return shift


def _segments(rounds: range) -> list[range]:
    """Split rounds into near-equal segments of at most `SEGMENT`.

    >>> _segments(range(1, 23))
    [range(1, 8), range(8, 15), range(15, 23)]
    """
    count = math.ceil(len(rounds) / SEGMENT)
    return [rounds[i * len(rounds) // count : (i + 1) * len(rounds) // count] for i in range(count)]
