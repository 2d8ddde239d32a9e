"""Users' models that do not return plain logits."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fedunlearn import Refused
from fedunlearn.core import state_dicts
from fedunlearn.core.schema import Schema
from fedunlearn.models.building import build

OWN = """
import collections, types, torch
from torch import nn

def load(client: int):
    y = torch.arange(40) % 2
    return torch.utils.data.TensorDataset(torch.randn(40, 6) + 4 * torch.eye(2, 6)[y], y)

def tokens(client: int):
    return [([1 + n % 2] * (1 + n % 5), n % 2) for n in range(40)]

class Net(nn.Module):
    def __init__(self, end, width=2):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU())
        self.side, self.head, self.end = nn.Linear(8, width), nn.Linear(8, width), end

    def forward(self, x):
        h = self.body(x)
        return self.end(self, h, self.head(h))

Pair = collections.namedtuple("Pair", "other logits")
def plain(): return Net(lambda m, h, z: z)
def softmax(): return Net(lambda m, h, z: z.softmax(1))
def softmax_by_hand(): return Net(lambda m, h, z: z.exp() / z.exp().sum(1, keepdim=True))
def softmax_when_served(): return Net(lambda m, h, z: z if m.training else z.softmax(1))
def log_softmax(): return Net(lambda m, h, z: z.log_softmax(1))
def sigmoids(): return Net(lambda m, h, z: z.sigmoid())
def with_features(): return Net(lambda m, h, z: (h, z))
def in_a_dict(): return Net(lambda m, h, z: {"loss": None, "out": z.softmax(1), "features": h})
def named(): return Net(lambda m, h, z: Pair(-z, z))
def attribute(): return Net(lambda m, h, z: types.SimpleNamespace(logits=z))
def auxiliary(): return Net(lambda m, h, z: (m.side(h), z) if m.training else z)
def squeezed(): return Net(lambda m, h, z: z.squeeze())
def parallel(): return nn.DataParallel(plain())
def double(): return plain().double()
def brain(): return plain().bfloat16()
def one_logit(): return Net(lambda m, h, z: z, 1)
def one_flat_logit(): return Net(lambda m, h, z: z.squeeze(), 1)
def one_sigmoid(): return Net(lambda m, h, z: 1 / (1 + (-z).exp()), 1)
def near_a_half(): return Net(lambda m, h, z: 0.5 + z / 10, 1)
def sparse(): return nn.Sequential(nn.EmbeddingBag(3, 8, sparse=True, padding_idx=0), nn.Linear(8, 2))

def two_heads(): return Net(lambda m, h, z: (z, m.side(h)))
def over_the_batch(): return Net(lambda m, h, z: z.softmax(0))
def labels(): return Net(lambda m, h, z: z.argmax(1))
def detached(): return Net(lambda m, h, z: z.detach())
def in_place(): return Net(lambda m, h, z: z.exp().mul_(9))
def fixed_batch(): return Net(lambda m, h, z: z.view(2, -1))
def scripted(): return torch.jit.ScriptModule()
def two_inputs(): return nn.Bilinear(3, 3, 2)
def branching(): return Net(lambda m, h, z: z if h.sum() > 0 else -z)
def broken_loss(logits, y): return nn.functional.binary_cross_entropy_with_logits(logits, y.float())
"""
SCHEMA = Schema(classes=(0, 1), shape=(6,), kind="float")
CENTRES = 4 * np.eye(2, 6, dtype=np.float32)
AS_PLAIN = ["softmax", "softmax_by_hand", "softmax_when_served", "log_softmax", "sigmoids", "with_features"]
AS_PLAIN += ["in_a_dict", "named", "attribute", "auxiliary", "squeezed", "parallel", "double"]


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    return {
        "data__source": "own:load",
        "data__clients": 3,
        "rounds": 4,
        "local__epochs": 8,
        "local__lr": 0.3,
        "workers": 1,
    }


@pytest.mark.parametrize(
    ("name", "like"),
    [*((name, "plain") for name in AS_PLAIN), ("one_flat_logit", "one_logit"), ("one_sigmoid", "one_logit")],
)
def test_a_model_gives_the_probabilities_of_its_plain_form_under_the_same_names(name, like, own, tmp_path):
    ours, plain = (build(f"own:{each}", SCHEMA, tmp_path, 0) for each in (name, like))
    assert state_dicts.sha256({k: t.float() for k, t in ours.state_dict().items()}) == state_dicts.sha256(
        {k: t.float() for k, t in plain.state_dict().items()}
    )
    x = torch.randn(5, 6)
    for training, rows in [(False, x), (False, x[:1]), (True, x)]:
        assert torch.allclose(ours.train(training)(rows).softmax(1), plain.train(training)(rows).softmax(1), atol=1e-5)


@pytest.mark.parametrize("name", ["one_logit", "near_a_half"])
def test_one_logit_is_the_log_odds_of_the_second_class(name, own, tmp_path):
    model, x = build(f"own:{name}", SCHEMA, tmp_path, 0), torch.randn(5, 6)
    assert torch.allclose(model(x).softmax(1)[:, 1:], model.forward(x).sigmoid())


def test_finding_out_what_a_model_returns_leaves_no_trace_in_it(own, tmp_path):
    older = build("own:softmax", SCHEMA.model_copy(update={"encoder_version": 2}), tmp_path, 0)
    assert torch.allclose(older(torch.randn(5, 6)).sum(1), torch.ones(5))  # an older run goes on as it was trained
    built = build("own:softmax", SCHEMA, tmp_path, 0)
    assert state_dicts.sha256(built.state_dict()) == state_dicts.sha256(older.state_dict())


@pytest.mark.parametrize("name", ["softmax", "in_a_dict", "auxiliary", "one_sigmoid", "parallel", "brain", "sparse"])
def test_an_adapted_model_trains_forgets_predicts_and_exports(name, own, train, tmp_path):
    settings, x = own | {"model__name": f"own:{name}"}, CENTRES
    if name == "sparse":
        settings |= {"data__source": "own:tokens", "data__shape": 5, "local__optimizer": "adam", "local__lr": 0.05}
        x = np.array([[1, 1, 0, 0, 0], [2, 0, 0, 0, 0]])
    run = train(**settings)
    run.forget("2", method="retrain")
    assert run.model_sha256 == train(**settings, exclude="2").model_sha256
    assert run.predict(x).diagonal().min() > 0.9  # a second softmax would allow 0.73 at most
    assert run.forget("1").state == "done"
    run.export(tmp_path / "model.safetensors")
    assert not any(key.startswith("module.") for key in load_file(tmp_path / "model.safetensors"))
    assert run.forget("0", samples=["1", "2"], method="fedup").details["filter"] == "fitted"
    run.export(tmp_path / "model.pt2")
    exported = torch.export.load(tmp_path / "model.pt2").module()(torch.from_numpy(x))
    assert np.allclose(exported.softmax(1).detach(), run.predict(x), atol=1e-5)
    run.forget(label=1)
    assert run.predict(x)[:, 1].max() == 0


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("two_heads", "members 0 and 1 of its output could each be the logits"),
        ("over_the_batch", "softmax over the rows of a batch"),
        ("labels", "it returns torch.int64"),
        ("detached", "cannot be trained"),
        ("in_place", "cannot be trained: .* inplace"),
        ("fixed_batch", "need logits of shape"),
        ("scripted", "TorchScript"),
        ("two_inputs", r"needs 2 inputs \(input1, input2\)"),
        ("plain", 'under the loss "own:broken_loss"'),
    ],
)
def test_a_model_that_would_fail_later_is_refused_before_the_run_is_made(name, message, own, train, tmp_path):
    with pytest.raises(Refused, match=message):
        train(tmp_path / "new", **own, model__name=f"own:{name}", local__loss="own:broken_loss" * (name == "plain"))
    assert not (tmp_path / "new").exists()


def test_a_model_that_cannot_be_traced_is_pointed_to_safetensors(own, train, tmp_path):
    with pytest.raises(Refused, match=r"Export \.safetensors"):
        train(**own, model__name="own:branching").export(tmp_path / "model.pt2")
    assert not (tmp_path / "model.pt2").exists()
