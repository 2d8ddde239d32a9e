"""Users' models for tests, named as `tests.models:function`."""

import os
import time

import torch
from torch import nn


class Awkward(nn.Module):
    """A frozen layer, tied weights, BatchNorm, dropout, a constant buffer and a parameter that is never used."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(64, 200).requires_grad_(False)
        self.first, self.second, self.third = nn.Linear(200, 24), nn.Linear(24, 24), nn.Linear(24, 24)
        self.third.weight = self.second.weight
        self.norm, self.drop, self.head = nn.BatchNorm1d(24), nn.Dropout(0.2), nn.Linear(24, 10)
        self.unused = nn.Parameter(torch.zeros(()))
        self.register_buffer("constant", torch.tensor([2**40 + 1]))

    def forward(self, x):
        x = self.norm(self.first(self.frozen(x.flatten(1)))).relu()
        return self.head(self.drop(self.third(self.second(x).relu()).relu()))


class Fragile(nn.Linear):
    """Hangs on a row whose first value is 7, takes its process down on 8, and gives NaN on 9."""

    def __init__(self):
        super().__init__(4, 2)

    def forward(self, x):
        if self.training and (x[:, 0] == 7).any():
            time.sleep(300)
        if self.training and (x[:, 0] == 8).any():
            os._exit(1)
        return super().forward(x) * (torch.nan if self.training and (x[:, 0] == 9).any() else 1)


def too_narrow():
    return nn.Linear(3, 10)


def too_few_classes():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 3))


def wide():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 2048), nn.ReLU(), nn.Linear(2048, 10))


def no_linear_layer():
    return nn.Sequential(nn.Conv2d(1, 10, 8), nn.Flatten())


def squared_error(logits, y):
    return (logits - nn.functional.one_hot(y, logits.shape[1])).square().sum(1).mean()


def plain_sgd(model, batches, local):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=local.lr), []
    for _ in range(local.epochs):
        for x, y in batches:
            optimizer.zero_grad()
            losses.append(nn.functional.cross_entropy(model(x), y))
            losses[-1].backward()
            optimizer.step()
    return torch.stack(losses).mean().item()


def tiny():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 10))


def say_where(model, batches, local):
    """The loss that it reports is its process's id."""
    plain_sgd(model, batches, local)
    return os.getpid() % 10**6


def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))


def bare_statistics():
    return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64, affine=False), nn.Linear(64, 10))


def own_noise(model, batches, local):
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter)
    return 0.0
