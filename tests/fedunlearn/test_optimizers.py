import pytest
import torch

from fedunlearn.optimizers import optimizer
from fedunlearn.settings.definition import Local


@pytest.mark.parametrize(
    ("name", "reference", "extra"),
    [
        ("sgd", torch.optim.SGD, {}),
        ("sgd", torch.optim.SGD, {"momentum": 0.9}),
        ("adam", torch.optim.Adam, {}),
        ("adamw", torch.optim.AdamW, {}),
    ],
)
def test_updates_equal_those_of_torchs_own_class(name, reference, extra):
    draw = torch.Generator().manual_seed(0)
    ours = [torch.randn(5, generator=draw) for _ in range(2)]
    theirs = [tensor.clone() for tensor in ours]
    update = optimizer(ours, Local.model_validate({"optimizer": name, "lr": 0.1, "weight-decay": 0.1} | extra))
    stock = reference(theirs, lr=0.1, weight_decay=0.1, **extra)
    for step in range(5):
        gradients = [torch.randn(5, generator=draw), torch.randn(5, generator=draw) if step % 2 else None]
        for tensor, gradient in zip(theirs, gradients, strict=True):
            tensor.grad = gradient
        stock.step()
        update(gradients)
    torch.testing.assert_close(ours, theirs)
