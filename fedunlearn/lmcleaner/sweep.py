"""The sweep: the round log rewritten as it would have been without the target, one round at a time."""

import math
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from fedunlearn.ledger.conditions import Conditions
from fedunlearn.ledger.rounds import Round, RoundLog, Share
from fedunlearn.lmcleaner.propagation import Point, Response, Step, propagate
from fedunlearn.rules import server_rule

SEGMENT = 10
"""Rounds that share one estimate of the curvature."""


class Responses(Protocol):
    """A source of `v ↦ (J - I) v`, where `J` is the Jacobian of a round of local training."""

    @property
    def coasting(self) -> bool:
        """Whether training barely responds to moving, in the latest segment. Real rounds then repair little."""

    def evidence(self, rounds: range) -> float:
        """How much there is to go on: 0 for nothing, and 1 or more for enough."""

    def during(self, segment: range, real_rounds: int) -> Callable[[int], Response]:
        """The response of each round in the segment, where `real_rounds` will follow the sweep."""


@dataclass(frozen=True)
class Replacement:
    """A client's part in a round, trained again without some of its rows."""

    client: str
    share: Share
    update: Callable[[], Tensor]
    conditions: Conditions


@dataclass
class Sweep:
    log: RoundLog
    rounds: range
    responses: Responses
    gone: Set[str]
    """Clients whose logged updates are dropped. They are never read."""
    replacements: Mapping[int, Replacement] = field(default_factory=dict)
    last_response: float = math.inf
    """The truncation horizon: after this round the correction is carried forward as it is."""
    real_rounds: int = 0
    guessed: Tensor | float = field(default=0.0, init=False)
    """The sum of the responses so far: the part of the correction that rests on the curvature, not on the log."""
    _fitted: tuple[range, Callable[[int], Response]] | None = field(default=None, init=False)

    def round(self, number: int, start: Point) -> Round:
        """The logged round as it would have gone from the corrected `start`."""
        logged, new = self.log.cohort(number), self.replacements.get(number)
        cohort = {client: share for client, share in logged.items() if client not in self.gone}
        inputs = self.log.updates(number).whole([place for place, client in enumerate(logged) if client in cohort])
        if new:
            cohort[new.client], inputs = new.share, torch.cat([inputs, new.update().to(inputs)[None]])
        step = Step(
            start=self.log.checkpoint(number - 1).weights,
            inputs=inputs,
            response=partial(self._respond, number) if cohort and number <= self.last_response else torch.zeros_like,
            rule=server_rule(self.log.settings, self.log.layout, [share.rows for share in cohort.values()]),
            into=inputs,
        )
        conditions = new.conditions if new else Conditions()
        return Round(number, cohort, *next(propagate(start, [step])), conditions=conditions)

    def _respond(self, number: int, v: Tensor) -> Tensor:
        if self._fitted is None or number not in self._fitted[0]:
            segment = next(segment for segment in _segments(self.rounds) if number in segment)
            self._fitted = segment, self.responses.during(segment, self.real_rounds)
        shift = self._fitted[1](number)(v)
        self.guessed = self.guessed + shift
        return shift


def _segments(rounds: range) -> list[range]:
    """
    >>> _segments(range(1, 23))
    [range(1, 8), range(8, 15), range(15, 23)]
    """
    count = math.ceil(len(rounds) / SEGMENT)
    return [rounds[i * len(rounds) // count : (i + 1) * len(rounds) // count] for i in range(count)]
