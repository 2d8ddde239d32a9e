"""Reading, from the round log, the pairs of consecutive updates that `secant` fits curvature to."""

from collections.abc import Callable, Set
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from fedunlearn import draws
from fedunlearn.ledger.rounds import RoundLog
from fedunlearn.lmcleaner import secant
from fedunlearn.lmcleaner.propagation import Response

MOST_PAIRS, ENOUGH_PAIRS = 32, 8


@dataclass(frozen=True)
class Pair:
    client: str
    earlier: int
    later: int


@dataclass(frozen=True)
class LoggedPairs:
    log: RoundLog
    trusted: Set[str]
    """The clients that curvature may learn from: never the target, nor any other that has asked to go."""
    convolution: float = 1.0
    """The strength for convolutions, whatever the other layers get."""

    def evidence(self, rounds: range) -> float:
        return len(self.around(rounds)) / ENOUGH_PAIRS

    def during(self, segment: range, strength: float) -> Callable[[int], Response]:
        response = self._fit(self.around(segment)).response(strength, self.convolution)
        return lambda number: response

    def around(self, segment: range) -> list[Pair]:
        """The pairs closest in time, from the segment, or from further out where it has too few."""
        logged, reach = range(self.log.oldest, self.log.rounds + 1), 1
        while True:
            span = range(max(logged.start, segment.start - reach), min(logged.stop, segment.stop + reach - 1))
            last: dict[str, int] = {}
            pairs = []
            for number in span:
                for client in self.log.cohort(number):
                    if client in last and client in self.trusted:
                        pairs.append(Pair(client, last[client], number))
                    last[client] = number
            if len(pairs) >= ENOUGH_PAIRS or span == logged:
                pairs.sort(key=lambda p: (p.later - p.earlier, draws.seed_for(p.client, p.later)))
                return pairs[:MOST_PAIRS]
            reach *= 4

    def _fit(self, pairs: list[Pair]) -> secant.Secant:
        log, layout = self.log, self.log.layout
        if not pairs:
            return secant.Secant(layout, [], 0.0)
        # The files are mapped, not loaded: only the layer in hand is decoded.
        cohort, updates, checkpoint = cache(log.cohort), cache(log.updates), cache(log.checkpoint)

        def update(layer: secant.Layer, client: str, number: int) -> Tensor:
            position = [list(cohort(number)).index(client)]
            return torch.cat([updates(number).of_slot(slot, position).view(slot.rows, -1) for slot in layer], 1)

        def start(layer: secant.Layer, number: int) -> Tensor:
            return secant.as_matrix(checkpoint(number - 1).weights, layer, layout)

        def differences(layer: secant.Layer) -> tuple[Tensor, Tensor]:
            shape = (len(pairs), layer[0].rows, sum(slot.size // slot.rows for slot in layer))
            du, dtheta = torch.empty((2, *shape), device=log.device)
            for row, p in enumerate(pairs):
                torch.sub(update(layer, p.client, p.later), update(layer, p.client, p.earlier), out=du[row])
                torch.sub(start(layer, p.later), start(layer, p.earlier), out=dtheta[row])
            return du, dtheta

        weights = torch.tensor([float(cohort(p.later)[p.client].rows) for p in pairs], device=log.device)
        return secant.fit(layout, differences, weights)
