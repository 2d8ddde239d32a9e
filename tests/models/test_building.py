import pytest
import torch
from torch import nn

from fedunlearn import Refused
from fedunlearn.core import state_dicts
from fedunlearn.core.schema import Schema
from fedunlearn.data.encoding import example
from fedunlearn.models.building import build
from fedunlearn.settings.model import Model

IMAGES = [(8, 8), (1, 28, 28), (32, 32, 3), (3, 21, 50), (3, 224, 168), (2, 2)]
OWN = """
from torch import nn
def sized(shape: NotImported, classes): return nn.Linear(shape[0], classes)
def lazy(classes=3): return nn.LazyLinear(classes)
def narrow(): return nn.Linear(2, 3)
def two_classes(): return nn.Linear(5, 2)
def needy(depth): ...
def nothing(): ...
"""
TABLE = Schema(classes=(0, 1, 2), shape=(5,), kind="float")


@pytest.mark.parametrize(
    ("name", "shape", "kind"),
    [
        *((name, shape, "pixels") for name in ("cnn", "lenet", "wide-cnn", "resnet") for shape in IMAGES),
        *(("mlp", shape, "float") for shape in [(), (7,), (3, 8, 8)]),
        *((name, (12,), "integer") for name in ("text", "transformer")),
    ],
)
def test_a_built_in_is_sized_from_the_data_stays_small_and_ends_in_a_linear_layer(name, shape, kind, tmp_path):
    schema = Schema(classes=("a", "b", "c"), shape=shape, kind=kind)
    model, outputs = build(name, schema, tmp_path, 0), []
    last = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
    last.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    assert model(example(schema, 4)) is outputs[0]
    assert outputs[0].shape == (4, 3)
    assert sum(p.numel() for p in model.parameters()) < 2_000_000


@pytest.mark.parametrize("name", ["text", "transformer"])
def test_a_text_model_ignores_padding_and_takes_any_token_id(name, tmp_path):
    model = build(name, Schema(classes=(0, 1), shape=(4,), kind="integer"), tmp_path, 0)
    ids = torch.tensor([[5, 50_000, 0, 0], [0, 0, 0, 0]])
    before = model(ids)
    with torch.no_grad():
        model.words.weight[0] += 1
    assert torch.allclose(model(ids), before)


def test_initial_weights_depend_on_the_seed_alone(tmp_path):
    first, again, other = (state_dicts.sha256(build("mlp", TABLE, tmp_path, seed).state_dict()) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("name", ["own:sized", "own:lazy"])
def test_a_user_s_model_can_be_sized_from_the_data(name, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    assert build(name, TABLE, tmp_path, 0).weight.shape == (3, 5)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("resent", 'Did you mean "resnet"'),
        ("cnn", "needs images"),
        ("text", "needs text"),
        ("own:narrow", r"does not fit the data, whose rows .* \(5,\)"),
        ("own:two_classes", "3 classes need logits"),
        ("own:needy", "depth"),
        ("own:nothing", "not a torch.nn.Module"),
        (Model(tune="adapters"), "for Hugging Face models"),
    ],
)
def test_a_model_that_cannot_work_is_refused(model, message, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    with pytest.raises(Refused, match=message):
        build(model, TABLE, tmp_path, 0)
