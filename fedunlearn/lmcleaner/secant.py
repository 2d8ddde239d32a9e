"""Curvature without data: how local training responds to moving, read from clients' consecutive updates.

A pair is one client's update less its previous one, `Δu`, with the move of the global model between the two,
`Δθ`. Each layer is a matrix. In the basis of the pairs' top left and right singular directions, with `x` the
mean square of `Δu` there, a round of local training has the Jacobian

    J = exp(-c·x)

and outside that basis it has the identity. The one scalar `c` is fitted to `Δu ≈ (J - I) Δθ`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedunlearn.lmcleaner.propagation import Response
from fedunlearn.models.layout import Layout, Slot

RANK = 128

Layer = tuple[Slot, ...]
Differences = Callable[[Layer], tuple[Tensor, Tensor]]
"""A layer's `Δu` and `Δθ`, each shaped pairs × rows × columns. Only one layer's are held at a time."""


@dataclass(frozen=True)
class Basis:
    layer: Layer
    left: Tensor
    right: Tensor
    x: Tensor


@dataclass(frozen=True)
class Secant:
    layout: Layout
    bases: list[Basis]
    c: float

    def response(self, strength: float = 1.0, convolution: float = 1.0) -> Response:
        """`v ↦ (J - I) v`, with the fitted `c` times `convolution` in convolutions, and times `strength` elsewhere."""
        shares = [convolution if len(basis.layer[0].shape) > 2 else strength for basis in self.bases]
        factors = [torch.expm1(-share * self.c * basis.x) for share, basis in zip(shares, self.bases, strict=True)]

        def respond(v: Tensor) -> Tensor:
            shift = torch.zeros_like(v)
            statistics = slice(self.layout.weights_size, None)
            shift[statistics] = -v[statistics]  # each round estimates them afresh, so J = 0
            for b, factor in zip(self.bases, factors, strict=True):
                moved = b.left @ (factor * (b.left.T @ as_matrix(v, b.layer, self.layout) @ b.right)) @ b.right.T
                widths = [slot.size // slot.rows for slot in b.layer]
                for slot, part in zip(b.layer, moved.split(widths, 1), strict=True):
                    shift[self.layout.spans[slot]] = part.flatten()
            return shift

        return respond


def as_matrix(flat: Tensor, layer: Layer, layout: Layout) -> Tensor:
    return torch.cat([flat[layout.spans[slot]].view(slot.rows, -1) for slot in layer], 1)


def fit(layout: Layout, differences: Differences, weights: Tensor) -> Secant:
    """`weights` says how much each pair counts in the fit of `c`."""
    weights = (weights / weights.sum())[:, None, None]
    bases, moments = [], []
    for layer in layout.layers:
        du, dtheta = differences(layer)
        right = directions(du.flatten(0, 1))
        du, dtheta = du @ right, dtheta @ right
        left = directions(du.mT.flatten(0, 1))
        du, dtheta = left.T @ du, left.T @ dtheta
        bases.append(Basis(layer, left, right, du.square().mean(0)))
        moments.append(torch.stack([bases[-1].x, (weights * du * dtheta).sum(0), (weights * dtheta**2).sum(0)]))
    return Secant(layout, bases, _least_squares(*torch.cat([m.flatten(1) for m in moments], 1)))


def directions(rows: Tensor, rank: int = RANK) -> Tensor:
    """The top right singular directions, as orthonormal columns: exact for few columns, else from a sketch."""
    if rows.shape[1] <= rank:
        return _principal(rows)
    draw = torch.Generator().manual_seed(0)
    sketch = torch.randn(len(rows), min(rank, len(rows)), generator=draw).to(rows.device)
    span: Tensor = torch.linalg.qr(rows.T @ sketch).Q
    span = torch.linalg.qr(rows.T @ (rows @ span)).Q
    return span @ _principal(rows @ span)


def _principal(rows: Tensor) -> Tensor:
    vectors: Tensor = torch.linalg.eigh((rows.T @ rows).double()).eigenvectors
    return vectors.float()


def _least_squares(x: Tensor, du_dtheta: Tensor, dtheta_squared: Tensor) -> float:
    """The `c` that minimises `Σ |Δu - (exp(-c·x) - 1) Δθ|²`, from a grid wide enough for any scale."""
    if not x.max() > 0:
        return 0.0

    def misfit(c: float) -> float:
        factor = torch.expm1(-c * x)
        return float((factor * (factor * dtheta_squared - 2 * du_dtheta)).sum())

    return min((10 ** (power / 4) / float(x.max()) for power in range(-4, 25)), key=misfit)
