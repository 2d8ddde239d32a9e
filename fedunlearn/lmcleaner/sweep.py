"""The sweep: the round log rewritten as it would have been without the target, one round at a time."""

import math
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from fedunlearn.ledger.rounds import Cohort, Round, RoundLog, Share
from fedunlearn.lmcleaner.propagation import Response, Step, propagate
from fedunlearn.rules import server_rule

SEGMENT = 10
"""Rounds that share one estimate of the curvature."""


class Responses(Protocol):
    """A source of `v ↦ (J - I) v`, where `J` is the Jacobian of a round of local training."""

    def evidence(self, rounds: range) -> float:
        """How much there is to go on: 0 for nothing, and 1 or more for enough."""

    def during(self, segment: range, strength: float) -> Callable[[int], Response]:
        """The response of each round in the segment, with its contraction scaled by `strength`."""


@dataclass(frozen=True)
class Replacement:
    """A client's part in a round, trained again without some of its rows."""

    client: str
    share: Share
    update: Callable[[], Tensor]


@dataclass(frozen=True)
class Sweep:
    log: RoundLog
    responses: Responses
    gone: Set[str]
    """Clients whose logged updates are dropped. They are never read."""
    replacements: Mapping[int, Replacement] = field(default_factory=dict)
    last_response: float = math.inf
    """The truncation horizon: after this round the correction is carried forward as it is."""

    def rewrite(self, rounds: range, strength: float) -> Iterator[Round]:
        """The corrected rounds, from the logged start of the first."""
        if not rounds:
            return
        steps = (step for segment in _segments(rounds) for step in self._steps(segment, strength))
        corrected = propagate(self.log.checkpoint(rounds.start - 1), steps)
        for number, (updates, end) in zip(rounds, corrected, strict=True):
            yield Round(number, self._cohort(number), updates, end)

    def _cohort(self, number: int) -> Cohort:
        kept = {client: share for client, share in self.log.cohort(number).items() if client not in self.gone}
        new = self.replacements.get(number)
        return kept | {new.client: new.share} if new else kept

    def _steps(self, segment: range, strength: float) -> Iterator[Step]:
        response = self.responses.during(segment, strength)
        for number in segment:
            kept = [position for position, client in enumerate(self.log.cohort(number)) if client not in self.gone]
            inputs, new = self.log.updates(number).whole(kept), self.replacements.get(number)
            yield Step(
                start=self.log.checkpoint(number - 1).weights,
                inputs=torch.cat([inputs, new.update().to(inputs)[None]]) if new else inputs,
                response=response(number) if number <= self.last_response else torch.zeros_like,
                rule=server_rule(
                    self.log.settings, self.log.layout, [share.rows for share in self._cohort(number).values()]
                ),
            )


def _segments(rounds: range) -> list[range]:
    """
    >>> _segments(range(1, 23))
    [range(1, 8), range(8, 15), range(15, 23)]
    """
    count = math.ceil(len(rounds) / SEGMENT)
    return [rounds[i * len(rounds) // count : (i + 1) * len(rounds) // count] for i in range(count)]
