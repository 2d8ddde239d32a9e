import torch
from hypothesis import given
from hypothesis import strategies as st

from fedunlearn.core.layout import Layout, TensorSpec
from fedunlearn.storage.quantised import Encoder, decode


def layout_of(*shapes):
    specs = [TensorSpec(names=[f"t{i}"], shape=shape, dtype="float32") for i, shape in enumerate([*shapes, (2,)])]
    return Layout(weights=specs[:-1], statistics=specs[-1:], frozen_sha256="")


def round_trip(updates, layout):
    encoder, decoded = Encoder(layout, "int8", 0, torch.device("cpu")), torch.empty_like(updates)
    encoder.encode(updates, list(map(str, range(len(updates)))), stored := encoder.allocate(len(updates)))
    decode(stored, range(len(updates)), layout, decoded)
    return decoded


@given(
    st.lists(st.lists(st.integers(1, 5), max_size=3), min_size=1, max_size=3),
    st.integers(0, 3),
    st.sampled_from([0.0, 1e-12, 1.0, 1e12]),
)
def test_the_error_is_under_one_step_and_statistics_are_kept_whole(shapes, clients, scale):
    layout = layout_of(*shapes)
    updates = scale * torch.randn(clients, layout.size, generator=torch.Generator().manual_seed(0))
    decoded = round_trip(updates, layout)
    assert torch.equal(decoded[:, -2:], updates[:, -2:])
    for spec in layout.weights:
        span = layout.spans[spec]
        assert ((decoded - updates)[:, span].abs() <= updates[:, span].abs().amax(1, keepdim=True) / 126).all()


def test_values_far_below_one_step_survive_on_average():
    updates = torch.tensor([1.0, 0.001, -0.002, 0.0, 0.0]).repeat(50_000, 1)
    torch.testing.assert_close(round_trip(updates, layout_of((3,))).mean(0), updates[0], atol=1e-4, rtol=0)


def test_a_quiet_row_keeps_its_own_precision():
    updates = torch.tensor([[100.0, -50.0, 1e-4, 3e-5, 0.0, 0.0]])
    torch.testing.assert_close(round_trip(updates, layout_of((2, 2))), updates, atol=0, rtol=0.03)
