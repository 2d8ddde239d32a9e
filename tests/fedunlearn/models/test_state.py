import pytest
import torch
from torch import nn

from fedunlearn import Refused
from fedunlearn.models import state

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
    before = state.sha256(model.state_dict())
    layout = state.find_layout(model, X)
    assert [slot.names for slot in layout.weights] == [
        ("1.weight", "3.weight"),
        ("1.bias",),
        ("2.weight",),
        ("2.bias",),
    ]
    assert [slot.names[0] for slot in layout.statistics] == ["2.running_mean", "2.running_var", "2.num_batches_tracked"]
    assert (layout.weights_size, layout.size) == (28, 37)
    assert set(state.frozen(model.state_dict(), layout)) == {"0.weight", "0.bias"}
    assert [len(layer) for layer in layout.layers] == [2, 1, 1]
    assert state.sha256(model.state_dict()) == before


def test_the_flat_vector_and_the_frozen_tensors_are_the_whole_model():
    model, other = awkward(), awkward(1)
    layout = state.find_layout(model, X)
    model.train()(X)
    tensors = model.state_dict()
    flat = state.flatten(tensors, layout)
    assert state.sha256(state.frozen(tensors, layout) | state.unflatten(flat, layout)) == state.sha256(tensors)
    state.load(other, flat, layout)
    assert torch.equal(state.flatten(other.state_dict(), layout), flat)
    assert other[3].weight is other[1].weight
    assert state.find_layout(other, X).frozen_sha256 != layout.frozen_sha256


def test_settling_makes_counters_whole_and_variances_positive_and_leaves_the_rest():
    layout = state.find_layout(awkward(), X)
    tensors = state.unflatten(state.settle(torch.full((layout.size,), -2.75), layout), layout)
    assert tensors["2.running_var"].min() > 0
    assert tensors["2.num_batches_tracked"] == -3
    assert tensors["2.running_mean"].eq(-2.75).all()


def test_a_model_with_nothing_to_train_is_refused():
    with pytest.raises(Refused, match="no parameter that trains"):
        state.find_layout(awkward().requires_grad_(False), X)
