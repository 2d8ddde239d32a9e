"""The curvature product, measured: how a round's updates change when its start moves by the drift `v`.

A retained client `j` runs the logged round again from the corrected start. Its response is a finite difference,

    r = u_j(θ + v) - u_j(θ)

whose second term is in the log. Every retained update is then shifted by a share of `r`. Local training is a black box
here, and only the spread of the clients' responses is noise, not the spread of their updates.
"""

import functools
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedunlearn.methods.lmcleaner.constants import CALM, HISTORY, MEMORY, MIN_SHARE, OVERSHOOT, RIDGE


@dataclass(frozen=True)
class Measured:
    drift: Tensor
    shift: Tensor
    agreement: float
    clients: frozenset[str]


@dataclass
class Probes:
    size: int
    """How many values of a vector are weights. The rest are statistics, which are shifted but not compared."""
    momentum: bool = False
    """Whether the server's rule carries each round's error on. Responses then persist whatever share is passed on."""
    agreements: list[float] = field(default_factory=list)
    calm: bool = True
    """Whether the probes have agreed well so far. Once they have not, it stays false."""
    _agreement: float | None = None
    _persistence: float = 0.0
    _response: Tensor | None = None
    _history: deque[Measured] = field(default_factory=lambda: deque(maxlen=HISTORY))

    def measure(
        self, pairs: Iterable[tuple[Tensor, Tensor]], mean: Tensor, weights: Sequence[float], whole: bool
    ) -> Tensor:
        """Compute a round's shift from each prober's real and logged update. `mean` is of all logged updates.

        A client's agreement is the cosine between its real and its logged update, both less `mean`. Where it is low,
        much of the response is that client's own chaos, and less is passed on. A `whole` shift passes on all, and so
        cancels any shift that the log already has.

        >>> update, v = torch.tensor([1.0, 0.0]), torch.tensor([0.0, 2.0])
        >>> Probes(size=2).measure([(update - v / 2, update)], torch.zeros(2), [1.0], whole=False)
        tensor([ 0.0000, -0.7071])
        """
        response, agreement, own, total = torch.zeros_like(mean), 0.0, slice(self.size), sum(weights)
        for (real, logged), weight in zip(pairs, weights, strict=True):
            response.add_(real - logged, alpha=weight / total)
            cosine = float(torch.cosine_similarity((real - mean)[own], (logged - mean)[own], 0))
            agreement += weight / total * max(0.0, cosine)
        if self._response is not None:
            cosine = float(torch.cosine_similarity(response[own], self._response[own], 0))
            self._persistence = MEMORY * self._persistence + (1 - MEMORY) * cosine
        self._agreement = agreement if self._agreement is None else MEMORY * self._agreement + (1 - MEMORY) * agreement
        self._response, self.calm = response, self.calm and self._agreement >= CALM
        self.agreements.append(agreement)
        signal = 1 - (1 - agreement) / len(weights)
        share = signal**2 if self.momentum else signal + OVERSHOOT * self._persistence
        return response if whole else response * min(1.0, max(MIN_SHARE, share))

    def remember(self, v: Tensor, shift: Tensor, clients: frozenset[str]) -> None:
        """Let the shift that was just measured, which holds the data of `clients`, predict later ones."""
        self._history.append(Measured(v, shift, self.agreements[-1], clients))

    def predict(self, v: Tensor) -> tuple[Tensor, frozenset[str]]:
        """Predict the shift for a round with no probe, and name the clients whose data is in it.

        The response is linear in a small drift. So `v` is fitted as a mix of the drifts that were lately probed, and
        the shift is the same mix of theirs.
        """
        known = [past for past in self._history if past.drift[: self.size].any()]
        if not known:
            return torch.zeros_like(v), frozenset()
        drifts = [past.drift[: self.size] for past in known]
        gram = torch.tensor([[float(a @ b) for b in (*drifts, v[: self.size])] for a in drifts], dtype=torch.float64)
        mix = torch.linalg.solve(gram[:, :-1] + RIDGE * gram.diag().diag(), gram[:, -1])
        shift = torch.zeros_like(v)
        for part, past in zip(mix.tolist(), known, strict=True):
            shift.add_(past.shift, alpha=part * past.agreement)
        return shift, frozenset[str]().union(*(past.clients for past in known))


def typical_errors(responses: Iterable[Tensor], rows: Sequence[int], signs: Tensor) -> Tensor:
    """Make random vectors as large, in every direction, as one client's response less the mean response.

    That is the error that one probe makes. Each row of `signs` mixes the responses in another way. The mix hides each
    client's own, as a model's update does.

    >>> typical_errors(torch.tensor([[1.0], [3.0]]), rows=[5, 5], signs=torch.tensor([[1.0, -1.0]]))
    tensor([[-1.4142]])
    """
    shares = signs.new_tensor(rows) / sum(rows)
    mixes = signs * shares.sqrt()
    parts = zip((mixes - mixes.sum(1, keepdim=True) * shares).T, responses, strict=True)
    return functools.reduce(Tensor.add_, (torch.outer(mix.to(response), response) for mix, response in parts))
