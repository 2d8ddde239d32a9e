import pytest
import torch
from torch import nn

from fedunlearn.core.schema import Schema
from fedunlearn.evaluation import attacks
from fedunlearn.tasks.classification import Classification


def test_kl_and_margins_have_their_textbook_values():
    p, q = torch.tensor([[0.5, 0.25, 0.25]]), torch.tensor([[0.1, 0.6, 0.3]])
    task = Classification(Schema(classes=(0, 1, 2), shape=(1,), kind="float"))
    assert task.divergence(q.log(), p.log()) == pytest.approx(float((p * (p / q).log()).sum()))
    assert task.fit(q.log(), torch.tensor([1])).item() == pytest.approx(torch.tensor(0.6 / 0.4).log().item())


@pytest.mark.parametrize(("leak", "low", "high"), [(0.0, 0.42, 0.58), (2.0, 0.85, 1.0)])
def test_ulira_finds_a_leak_that_differs_by_row_and_finds_none_where_there_is_none(leak, low, high):
    draw = torch.Generator().manual_seed(0)
    half = torch.rand(8, 300, generator=draw) < 0.5
    member = torch.cat([half, ~half])
    scores = 50 * torch.randn(300, generator=draw) + leak * member + torch.randn(16, 300, generator=draw)
    ratios = attacks.likelihood_ratios(scores, member)
    assert attacks.membership(scores[member], scores[~member])[0] < 0.53  # one threshold for all rows sees nothing
    assert low < attacks.membership(ratios[member], ratios[~member])[0] <= high


def test_eight_bits_round_a_copy():
    model = nn.Linear(100, 100)
    rounded = attacks.in_8_bits(model).weight
    assert len(rounded.unique()) <= 255 < len(model.weight.unique())
    assert (rounded - model.weight).abs().max() <= model.weight.abs().max() / 253
