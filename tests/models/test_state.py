import pytest
import torch
from torch import nn

from fedunlearn import Refused
from fedunlearn.core import state_dicts

X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))


def awkward(seed=0):
    """A frozen layer, two tied ones and BatchNorm."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4, bias=False))
    model[0].requires_grad_(False)
    model[3].weight = model[1].weight
    return model


def test_tied_weights_are_listed_once_statistics_apart_and_frozen_ones_not_at_all():
    model = awkward()
    before = state_dicts.sha256(model.state_dict())
    layout = state_dicts.find_layout(model, X)
    assert [spec.names for spec in layout.weights] == [
        ("1.weight", "3.weight"),
        ("1.bias",),
        ("2.weight",),
        ("2.bias",),
    ]
    assert [spec.names[0] for spec in layout.statistics] == ["2.running_mean", "2.running_var", "2.num_batches_tracked"]
    assert (layout.weights_size, layout.size) == (28, 37)
    assert set(state_dicts.frozen(model.state_dict(), layout)) == {"0.weight", "0.bias"}
    assert [len(layer) for layer in layout.layers] == [2, 1, 1]
    assert state_dicts.sha256(model.state_dict()) == before


def test_the_flat_vector_and_the_frozen_tensors_are_the_whole_model():
    model, other = awkward(), awkward(1)
    layout = state_dicts.find_layout(model, X)
    model.train()(X)
    tensors = model.state_dict()
    flat = state_dicts.to_vector(tensors, layout)
    assert state_dicts.sha256(
        state_dicts.frozen(tensors, layout) | state_dicts.from_vector(flat, layout)
    ) == state_dicts.sha256(tensors)
    state_dicts.load(other, flat, layout)
    assert torch.equal(state_dicts.to_vector(other.state_dict(), layout), flat)
    assert other[3].weight is other[1].weight
    assert state_dicts.find_layout(other, X).frozen_sha256 != layout.frozen_sha256


def test_settling_makes_counters_whole_and_variances_positive_and_leaves_the_rest():
    layout = state_dicts.find_layout(awkward(), X)
    tensors = state_dicts.from_vector(state_dicts.fix_statistics(torch.full((layout.size,), -2.75), layout), layout)
    assert tensors["2.running_var"].min() > 0
    assert tensors["2.num_batches_tracked"] == -3
    assert tensors["2.running_mean"].eq(-2.75).all()


def test_a_model_with_nothing_to_train_is_refused():
    with pytest.raises(Refused, match="no parameter that trains"):
        state_dicts.find_layout(awkward().requires_grad_(False), X)
