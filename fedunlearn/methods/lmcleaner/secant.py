"""Curvature without data: how local training responds to moving, read from clients' consecutive updates.

A pair is one client's update less its previous one, `Δu`. Training pulls hardest in the directions where `Δu` varies
most. Each layer is a matrix. In the basis of the pairs' top left and right singular directions, with `x` the mean
square of `Δu` there, a round of local training has the Jacobian

    J = exp(-stiffness · x / max x)

and outside that basis it has the identity.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedunlearn.core.layout import Layout, TensorSpec
from fedunlearn.methods.lmcleaner.propagation import Response

RANK, SKETCHED_ROWS = 128, 4096
"""Sizes of the sketch that finds a layer's directions. They bound its time and memory."""
TABLE_ROWS, TABLE_RATIO = 1024, 8
"""A layer this long and narrow is a table, such as of embeddings. Its rows move apart, so each is its own direction."""

Layer = tuple[TensorSpec, ...]
Differences = Callable[[Layer], Tensor]
"""A layer's `Δu`, shaped pairs × rows × columns. Only one layer's are held at a time."""


@dataclass(frozen=True)
class Basis:
    layer: Layer
    left: Tensor | None
    """None for a table."""
    right: Tensor
    x: Tensor

    def scaled(self, matrix: Tensor, factor: Tensor) -> Tensor:
        if self.left is None:
            return (factor * (matrix @ self.right)) @ self.right.T
        return self.left @ (factor * (self.left.T @ matrix @ self.right)) @ self.right.T


@dataclass(frozen=True)
class Secant:
    layout: Layout
    bases: list[Basis]

    def response(self, stiffness: float) -> Response:
        """Make the map `v ↦ (J - I) v`."""
        largest = max((float(basis.x.max()) for basis in self.bases), default=0.0) or 1.0
        factors = [torch.expm1(-stiffness * (basis.x / largest)) for basis in self.bases]

        def respond(v: Tensor) -> Tensor:
            shift = torch.zeros_like(v)
            statistics = slice(self.layout.weights_size, None)
            shift[statistics] = -v[statistics]  # each round estimates them afresh, so J = 0
            for basis, factor in zip(self.bases, factors, strict=True):
                moved = basis.scaled(as_matrix(v, basis.layer, self.layout), factor)
                widths = [spec.size // spec.rows for spec in basis.layer]
                for spec, part in zip(basis.layer, moved.split(widths, 1), strict=True):
                    shift[self.layout.spans[spec]] = part.flatten()
            return shift

        return respond


def as_matrix(flat: Tensor, layer: Layer, layout: Layout) -> Tensor:
    return torch.cat([flat[layout.spans[spec]].view(spec.rows, -1) for spec in layer], 1)


def fit(layout: Layout, differences: Differences) -> Secant:
    return Secant(layout, [_basis(layer, differences(layer)) for layer in layout.layers])


def _basis(layer: Layer, du: Tensor) -> Basis:
    pairs, rows, columns = du.shape
    right, du = directions(du.flatten(0, 1))
    du = du.unflatten(0, (pairs, rows))
    if rows > max(TABLE_ROWS, TABLE_RATIO * columns):
        x = du.square().mean(0)  # too few pairs touch each entry, so take it from its row's and its column's sums
        return Basis(layer, None, right, x.sum(1, keepdim=True) * (x.sum(0) / x.sum().clamp(min=1e-30)))
    left, du = directions(du.mT.flatten(0, 1))
    return Basis(layer, left, right, du.unflatten(0, (pairs, -1)).square_().mean(0).T)


def directions(rows: Tensor, rank: int = RANK) -> tuple[Tensor, Tensor]:
    """Find the top right singular directions, as orthonormal columns, and the rows' coordinates in them.

    They are exact for few columns, and otherwise come from a sketch.
    """
    span = None
    if rows.shape[1] > rank:
        generator = torch.Generator().manual_seed(0)
        sketch = torch.randn(rows.shape[1], min(rank, len(rows)), generator=generator).to(rows.device)
        some = rows[: max(SKETCHED_ROWS, len(rows) // 4)]
        span = torch.linalg.qr(some.T @ (some @ sketch)).Q
        rows = rows @ span
    vectors: Tensor = torch.linalg.eigh((rows.T @ rows).double()).eigenvectors.float()
    return vectors if span is None else span @ vectors, rows @ vectors
