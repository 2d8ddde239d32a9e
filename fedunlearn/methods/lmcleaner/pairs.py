"""Reading, from the round log, the pairs of consecutive updates that `secant` fits curvature to."""

from collections.abc import Callable, Set
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from fedunlearn.core import seeding
from fedunlearn.core.tensors import empty
from fedunlearn.core.trajectory import LogView
from fedunlearn.methods.lmcleaner import secant
from fedunlearn.methods.lmcleaner.constants import MAX_PAIRS, MIN_PAIRS, STIFFNESS
from fedunlearn.methods.lmcleaner.propagation import Response

MAX_VALUES = 2**27
"""A layer so large that its pairs would hold more than this gets fewer of them."""


@dataclass(frozen=True)
class Pair:
    client: str
    earlier: int
    later: int


@dataclass
class LoggedPairs:
    log: LogView
    trusted: Set[str]
    """The clients that curvature may learn from: never the target, nor any other that has asked to go."""

    def known(self, rounds: range) -> bool:
        return len(rounds) == 1 or bool(self.around(rounds))  # one round needs no curvature

    def during(self, segment: range) -> Callable[[int], Response]:
        response = self._fit(self.around(segment)).response(STIFFNESS)
        return lambda number: response

    def around(self, segment: range) -> list[Pair]:
        """Choose the pairs closest in time, from the segment, or from further out where it has too few."""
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
            if len(pairs) >= MIN_PAIRS or span == logged:
                pairs.sort(key=lambda p: (p.later - p.earlier, seeding.seed_for(p.client, p.later)))
                return pairs[:MAX_PAIRS]
            reach *= 4

    def _fit(self, pairs: list[Pair]) -> secant.Secant:
        log, layout = self.log, self.log.layout
        if not pairs:
            return secant.Secant(layout, [])
        # The files are mapped, not loaded: only the layer in hand is decoded.
        places = cache(lambda number: {client: place for place, client in enumerate(log.cohort(number))})
        updates = cache(log.updates)

        def differences(layer: secant.Layer) -> Tensor:
            widths = [spec.size // spec.rows for spec in layer]
            used = pairs[: max(MIN_PAIRS, MAX_VALUES // (layer[0].rows * sum(widths)))]
            du = empty((len(used), layer[0].rows, sum(widths)), log.device)
            for spec, columns in zip(layer, du.split(widths, 2), strict=True):
                for pair, into in zip(used, columns, strict=True):
                    earlier, later = (updates(t).of(places(t)[pair.client], spec) for t in (pair.earlier, pair.later))
                    torch.sub(later.view_as(into), earlier.view_as(into), out=into)
            if du.numel() > MAX_VALUES // 32:  # what has been read of a mapped file counts as memory
                updates.cache_clear()
            return du

        return secant.fit(layout, differences)
