"""The sweep: the round log rewritten as it would have been without some clients, one round at a time."""

import math
from collections.abc import Iterator, Set
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from fedunlearn import draws
from fedunlearn.ledger.rounds import Cohort, Round, RoundLog
from fedunlearn.lmcleaner import secant
from fedunlearn.lmcleaner.propagation import Response, Step, propagate
from fedunlearn.rules import server_rule

SEGMENT = 10
"""Rounds that share one fit of the curvature."""
MOST_PAIRS, ENOUGH_PAIRS = 32, 8


@dataclass(frozen=True)
class Pair:
    client: str
    earlier: int
    later: int


@dataclass(frozen=True)
class Sweep:
    log: RoundLog
    gone: Set[str]
    """Clients whose updates are dropped. They are never read."""
    barred: Set[str]
    """Clients that the curvature must not learn from: those, and any others that have asked to go."""

    def rewrite(self, rounds: range, strength: float) -> Iterator[Round]:
        """The corrected rounds, from the logged start of the first."""
        if not rounds:
            return
        steps = (step for segment in _segments(rounds) for step in self._steps(segment, strength))
        corrected = propagate(self.log.checkpoint(rounds.start - 1), steps)
        for number, (updates, end) in zip(rounds, corrected, strict=True):
            yield Round(number, self.retained(number), updates, end)

    def retained(self, number: int) -> Cohort:
        return {client: share for client, share in self.log.cohort(number).items() if client not in self.gone}

    def pairs(self, segment: range) -> list[Pair]:
        """The pairs closest in time, from the segment, or from around it where it has too few."""
        reach = 1
        while True:
            span = range(
                max(self.log.oldest, segment.start - reach),
                min(self.log.rounds + 1, segment.stop + reach - 1),
            )
            last: dict[str, int] = {}
            pairs = []
            for number in span:
                for client in self.log.cohort(number):
                    if client in last and client not in self.barred:
                        pairs.append(Pair(client, last[client], number))
                    last[client] = number
            if len(pairs) >= ENOUGH_PAIRS or len(span) > self.log.rounds - self.log.oldest:
                pairs.sort(key=lambda p: (p.later - p.earlier, draws.seed_for(p.client, p.later)))
                return pairs[:MOST_PAIRS]
            reach *= 4

    def _steps(self, segment: range, strength: float) -> Iterator[Step]:
        response = self._response(self.pairs(segment), strength)
        for number in segment:
            kept = self.retained(number)
            positions = [position for position, client in enumerate(self.log.cohort(number)) if client in kept]
            yield Step(
                start=self.log.checkpoint(number - 1).weights,
                inputs=self.log.updates(number).whole(positions),
                response=response,
                rule=server_rule(self.log.layout, [share.rows for share in kept.values()]),
            )

    def _response(self, pairs: list[Pair], strength: float) -> Response:
        log, layout = self.log, self.log.layout
        if not pairs:
            return secant.Secant(layout, [], 0.0).response()
        # The files are mapped, not loaded: only the layer in hand is decoded.
        cohort, updates, checkpoint = cache(log.cohort), cache(log.updates), cache(log.checkpoint)

        def update(layer: secant.Layer, client: str, number: int) -> Tensor:
            position = [list(cohort(number)).index(client)]
            return torch.cat([updates(number).of_slot(slot, position).view(slot.rows, -1) for slot in layer], 1)

        def differences(layer: secant.Layer) -> tuple[Tensor, Tensor]:
            shape = (len(pairs), layer[0].rows, sum(slot.size // slot.rows for slot in layer))
            du, dtheta = torch.empty((2, *shape), device=log.device)
            for row, p in enumerate(pairs):
                torch.sub(update(layer, p.client, p.later), update(layer, p.client, p.earlier), out=du[row])
                later, earlier = (
                    secant.as_matrix(checkpoint(t - 1).weights, layer, layout) for t in (p.later, p.earlier)
                )
                torch.sub(later, earlier, out=dtheta[row])
            return du, dtheta

        weights = torch.tensor([float(cohort(p.later)[p.client].rows) for p in pairs], device=log.device)
        return secant.fit(layout, differences, weights).response(strength)


def _segments(rounds: range) -> list[range]:
    """
    >>> _segments(range(1, 23))
    [range(1, 8), range(8, 15), range(15, 23)]
    """
    count = math.ceil(len(rounds) / SEGMENT)
    return [rounds[i * len(rounds) // count : (i + 1) * len(rounds) // count] for i in range(count)]
