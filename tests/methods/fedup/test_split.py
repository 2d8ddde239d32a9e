import pytest
import torch
from torch import nn

import fedunlearn
from fedunlearn.core.features import find_split

X = torch.rand(2, 1, 8, 8, generator=torch.Generator().manual_seed(0))


class HeadFirst(nn.Module):
    """Its last linear layer is declared first, and is followed by more work."""

    def __init__(self, skip=False):
        super().__init__()
        self.head, self.conv, self.body, self.skip = nn.Linear(5, 3), nn.Conv2d(1, 2, 3), nn.Linear(72, 5), skip

    def forward(self, x):
        scores = self.head(self.body(self.conv(x).flatten(1)).tanh())
        return (scores + x.flatten(1)[:, :3] if self.skip else scores).log_softmax(1)


@pytest.mark.parametrize(("name", "found", "width"), [("", "head", 5), ("body", "body", 72), ("conv", "conv", 64)])
def test_the_two_halves_make_the_whole(name, found, width):
    model, x = HeadFirst(), torch.rand(7, 1, 8, 8)
    split = find_split(model, X, name)
    assert (split.name, split.features(x).shape) == (found, (7, width))
    torch.testing.assert_close(split.classify(split.features(x)), model(x))


@pytest.mark.parametrize(
    ("model", "name", "reason"),
    [
        (nn.Sequential(nn.Conv2d(1, 3, 8), nn.Flatten()), "", "no linear layer"),
        (HeadFirst(), "haed", 'Did you mean "head"'),
        (HeadFirst(skip=True), "", "reaches the logits around it"),
        (nn.Sequential(nn.Flatten(), *[nn.Linear(64, 64)] * 2), "", "runs 2 times"),
        (nn.Sequential(nn.Flatten(), nn.Linear(64, 5000), nn.Linear(5000, 2)), "", "the limit is 4096"),
    ],
)
def test_a_model_with_no_usable_split_is_refused(model, name, reason):
    with pytest.raises(fedunlearn.Refused, match=reason):
        find_split(model, X, name)
