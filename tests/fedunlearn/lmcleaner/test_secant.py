import pytest
import torch

from fedunlearn.lmcleaner import secant
from fedunlearn.models.layout import Layout, Slot

WEIGHT, BIAS = (
    Slot(names=["l.weight"], shape=(3, 4), dtype="float32"),
    Slot(names=["l.bias"], shape=(3,), dtype="float32"),
)
LAYOUT = Layout(
    weights=[WEIGHT, BIAS], statistics=[Slot(names=["n.mean"], shape=(2,), dtype="float32")], frozen_sha256=""
)


def draw(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def fitted(du, dtheta):
    return secant.fit(LAYOUT, lambda layer: (du, dtheta), torch.ones(len(du)))


def test_the_response_equals_the_dense_kronecker_matrix_and_contracts():
    fit = fitted(-0.3 * draw(16, 3, 5), draw(16, 3, 5))
    (b,) = fit.bases
    basis = torch.kron(b.left.contiguous(), b.right.contiguous()).double()
    jacobian = basis @ torch.diag(torch.exp(-0.5 * fit.c * b.x.double()).flatten()) @ basis.T
    v = draw(17, seed=1)
    moved = v + fit.response(0.5)(v)
    before, after = (secant.as_matrix(flat, b.layer, LAYOUT).flatten().double() for flat in (v, moved))
    torch.testing.assert_close(after, jacobian @ before, atol=1e-5, rtol=1e-5)
    assert 0 < torch.linalg.eigvalsh(jacobian).min() < torch.linalg.eigvalsh(jacobian).max() < 1
    assert moved[15:].tolist() == [0, 0]  # statistics are estimated afresh


@pytest.mark.parametrize("scale", [1e-4, 1.0, 1e3])
def test_the_fit_finds_a_known_contraction_at_any_scale(scale):
    dtheta = scale * draw(2000, 3, 5)
    v = torch.cat([draw(15, seed=1), torch.zeros(2)])
    assert (fitted(-0.3 * dtheta, dtheta).response()(v) + 0.3 * v).norm() < 0.1 * v.norm()


def test_updates_that_never_change_mean_no_curvature():
    assert not fitted(torch.zeros(4, 3, 5), draw(4, 3, 5)).response()(torch.ones(17))[:15].any()


def test_the_sketch_finds_the_top_directions():
    rows = draw(300, 4) @ draw(4, 200, seed=1) + 1e-3 * draw(300, 200, seed=2)
    found = secant.directions(rows, rank=6)
    torch.testing.assert_close(found.T @ found, torch.eye(6), atol=1e-4, rtol=0)
    assert (rows - rows @ found @ found.T).norm() < 1e-3 * rows.norm()
