import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from fedunlearn.core.tensors import flatten
from fedunlearn.errors import Refused
from fedunlearn.methods.lmcleaner.curvature import MODES, Curvature, Objective


def objective_of(model, loss):
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    return Objective(model, names, loss), flatten(model.get_parameter(name).detach() for name in names)


def dense(response, size):
    return torch.stack([response(row) for row in torch.eye(size, dtype=torch.float64)])


@pytest.fixture(scope="module")
def problem():
    """A small classifier away from its own weights, and its matrices from a formula written out here."""
    torch.manual_seed(0)
    x, y = torch.randn(12, 3, dtype=torch.float64), torch.randint(3, (12,))
    model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.Tanh(), nn.Linear(4, 3, bias=False)).double()
    objective, _ = objective_of(model, lambda model: cross_entropy(model(x), y))
    theta = torch.randn(24, dtype=torch.float64)

    def logits(theta):
        return (x @ theta[:12].view(4, 3).T).tanh() @ theta[12:].view(3, 4).T

    hessian = torch.autograd.functional.hessian(lambda theta: cross_entropy(logits(theta), y), theta)
    jacobian, p = torch.autograd.functional.jacobian(logits, theta), logits(theta).softmax(1)
    outer = torch.diag_embed(p) - p[:, :, None] * p[:, None, :]
    return objective, theta, hessian, torch.einsum("nai,nab,nbj->ij", jacobian, outer, jacobian) / 12


@pytest.mark.parametrize("damping", [0.0, 0.3])
@pytest.mark.parametrize("mode", ["exact", "ggn", "low_rank"])
def test_a_mode_equals_its_dense_matrix(problem, mode, damping):
    objective, theta, hessian, ggn = problem
    assert not torch.allclose(hessian, ggn, atol=0.01)
    expected = (hessian if mode == "exact" else ggn) + damping * torch.eye(24, dtype=torch.float64)
    torch.testing.assert_close(dense(Curvature(mode, damping, rank=24).at(objective, theta), 24), expected)


def test_diag_converges_on_the_dense_diagonal_and_is_never_negative(problem):
    objective, theta, _, ggn = problem
    found = dense(Curvature("diag", probes=200).at(objective, theta), 24)
    torch.testing.assert_close(found, ggn.diag().diag(), rtol=0.3, atol=0)
    assert Curvature("diag", probes=1).at(objective, theta)(torch.ones_like(theta)).min() >= 0


def test_low_rank_finds_the_top_eigenvalue_and_is_exact_along_its_start(problem):
    objective, theta, _, ggn = problem
    found = dense(Curvature("low_rank", rank=8).at(objective, theta, start=theta), 24)
    assert torch.linalg.matrix_rank(found) == 8
    torch.testing.assert_close(torch.linalg.eigvalsh(found)[-1], torch.linalg.eigvalsh(ggn)[-1], rtol=1e-3, atol=0)
    torch.testing.assert_close(found @ theta, ggn @ theta)


def test_ggn_keeps_a_penalty_on_the_weights(problem):
    plain, theta, _, ggn = problem
    penalised, _ = objective_of(
        plain.model, lambda model: plain.loss(model) + sum(p.square().sum() for p in model.parameters())
    )
    torch.testing.assert_close(Curvature().at(penalised, theta)(theta), ggn @ theta + 2 * theta)


class Awkward(nn.Module):
    """Tied, frozen and unused weights, attention, an LSTM, BatchNorm and an activation checkpoint."""

    def __init__(self):
        super().__init__()
        self.embed, self.head, self.unused = nn.Embedding(5, 4), nn.Linear(4, 5), nn.Linear(1, 1)
        self.head.weight = self.embed.weight
        self.head.bias.requires_grad_(False)
        self.attend = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, activation="gelu", batch_first=True)
        self.recur, self.norm = nn.LSTM(4, 4, batch_first=True), nn.BatchNorm1d(4)

    def forward(self, tokens):
        hidden = self.norm(self.recur(self.attend(self.embed(tokens)))[0][:, -1])
        return {"hidden": hidden, "logits": checkpoint(self.head, hidden, use_reentrant=False)}


def awkward(dtype):
    torch.manual_seed(0)
    tokens = torch.randint(5, (6, 3))
    return objective_of(Awkward().to(dtype), lambda model: cross_entropy(model(tokens)["logits"], tokens[:, 0]))


def test_exact_is_the_derivative_of_the_gradient_on_an_awkward_model():
    objective, theta = awkward(torch.float64)
    theta, v = theta * 1.5, torch.randn_like(theta)
    expected = (objective.gradient(theta + 1e-6 * v) - objective.gradient(theta - 1e-6 * v)) / 2e-6
    torch.testing.assert_close(Curvature("exact").at(objective, theta)(v), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_the_model_and_the_random_state_are_left_alone(mode):
    objective, theta = awkward(torch.float32)
    before = {name: tensor.clone() for name, tensor in objective.model.state_dict().items()}
    random = torch.get_rng_state()
    with torch.no_grad():
        product = Curvature(mode, rank=3, probes=2).at(objective, theta * 1.5)(theta)
    assert product.isfinite().all() and product.any() and not product.requires_grad
    torch.testing.assert_close(objective.model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in objective.model.parameters())
    assert torch.equal(random, torch.get_rng_state())


@pytest.mark.parametrize("mode", MODES)
def test_a_linear_loss_has_only_the_damping(mode):
    objective, theta = objective_of(nn.Linear(2, 1), lambda model: model(torch.ones(3, 2)).sum())
    torch.testing.assert_close(Curvature(mode, damping=2).at(objective, theta)(theta), 2 * theta)


def test_ggn_is_refused_where_the_predictions_cannot_be_seen():
    objective, theta = objective_of(nn.Linear(2, 1), lambda model: model.weight.square().sum())
    with pytest.raises(Refused, match='"exact"'):
        Curvature().at(objective, theta)


@pytest.mark.parametrize(
    ("settings", "said"),
    [({"mode": "lowrank"}, 'mean "low_rank"'), ({"damping": -1}, "damping"), ({"rank": 0}, "rank")],
)
def test_bad_settings_are_refused(settings, said):
    with pytest.raises(Refused, match=said):
        Curvature(**settings)
