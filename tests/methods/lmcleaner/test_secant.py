import pytest
import torch

from fedunlearn.core.layout import Layout, TensorSpec
from fedunlearn.methods.lmcleaner import secant

WEIGHT, BIAS = (
    TensorSpec(names=["l.weight"], shape=(3, 4), dtype="float32"),
    TensorSpec(names=["l.bias"], shape=(3,), dtype="float32"),
)
LAYOUT = Layout(
    weights=[WEIGHT, BIAS], statistics=[TensorSpec(names=["n.mean"], shape=(2,), dtype="float32")], frozen_sha256=""
)


def draw(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def fitted(du, layout=LAYOUT):
    return secant.fit(layout, lambda layer: du)


def test_the_response_equals_the_dense_kronecker_matrix_and_contracts():
    du = draw(16, 3, 5)
    fit = fitted(du)
    (b,) = fit.bases
    basis = torch.kron(b.left.contiguous(), b.right.contiguous()).double()
    x = (du.flatten(1).double() @ basis).square().mean(0)
    jacobian = basis @ torch.diag(torch.exp(-5 * x / x.max())) @ basis.T
    v = draw(17, seed=1)
    moved = v + fit.response(5)(v)
    before, after = (secant.as_matrix(flat, b.layer, LAYOUT).flatten().double() for flat in (v, moved))
    torch.testing.assert_close(after, jacobian @ before, atol=1e-5, rtol=1e-5)
    assert 0 < torch.linalg.eigvalsh(jacobian).min() < torch.linalg.eigvalsh(jacobian).max() < 1
    assert moved[15:].tolist() == [0, 0]  # statistics are estimated afresh


@pytest.mark.parametrize("scale", [1e-4, 1e3])
def test_the_response_does_not_depend_on_the_size_of_the_updates(scale):
    du, v = draw(16, 3, 5), draw(17, seed=1)
    torch.testing.assert_close(fitted(scale * du).response(5)(v), fitted(du).response(5)(v), atol=1e-3, rtol=0)


def test_updates_that_never_change_mean_no_curvature():
    assert not fitted(torch.zeros(4, 3, 5)).response(5)(torch.ones(17))[:15].any()


def test_a_row_of_a_table_that_no_retained_client_touches_keeps_its_whole_correction():
    layout = Layout(
        weights=[TensorSpec(names=["e.weight"], shape=(2000, 4), dtype="float32")], statistics=[], frozen_sha256=""
    )
    du = draw(8, 2000, 4).index_fill(1, torch.tensor(7), 0)
    shift = fitted(du, layout=layout).response(5)(torch.ones(8000)).view(2000, 4).norm(dim=1)
    assert (shift == 0).nonzero().tolist() == [[7]]


def test_the_sketch_finds_the_top_directions():
    rows = draw(300, 4) @ draw(4, 200, seed=1) + 1e-3 * draw(300, 200, seed=2)
    found, coordinates = secant.directions(rows, rank=6)
    torch.testing.assert_close(found.T @ found, torch.eye(6), atol=1e-4, rtol=0)
    assert (rows - coordinates @ found.T).norm() < 1e-3 * rows.norm()
