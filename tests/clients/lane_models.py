"""Models of users' own, for digits: some of ordinary layers, and some that must not be trained in lanes."""

import random
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Tutorial(nn.Module):
    """As PyTorch's tutorials write a network, with a frozen layer and a residual that is added in place."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = nn.Conv2d(1, 5, 3), nn.Conv2d(5, 5, 3, padding=1), nn.BatchNorm2d(5)
        self.frozen, self.head = nn.Linear(45, 21).requires_grad_(False), nn.Linear(21, 10)

    def forward(self, x):
        x = F.relu(self.first(x.view(-1, 1, 8, 8)), inplace=True)
        y = self.norm(self.second(x))
        y += x
        return self.head(torch.tanh(self.frozen(F.max_pool2d(y.relu_(), 2).view(x.size(0), -1))))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.places, self.norm = nn.Parameter(torch.randn(8, 8) / 9), nn.LayerNorm(8)
        self.attend, self.head = nn.Linear(8, 21), nn.Linear(7, 10)

    def forward(self, x):
        q, k, v = self.attend(self.norm(x[:, 0] + self.places)).chunk(3, -1)
        return self.head(F.gelu(((q @ k.transpose(1, 2) / 3).softmax(-1) @ v).mean(1)))


def colour():
    spread = nn.Conv2d(1, 3, 1), nn.Conv2d(3, 4, 3), nn.SiLU(), nn.AvgPool2d(2)
    return nn.Sequential(nn.Flatten(), nn.Unflatten(1, (1, 8, 8)), *spread, nn.Flatten(), nn.Linear(36, 10))


def tied():
    first, second = nn.Linear(64, 64, bias=False), nn.Linear(64, 64)
    second.weight = first.weight
    return nn.Sequential(nn.Flatten(), first, nn.Sigmoid(), second, nn.LeakyReLU(), nn.Linear(64, 10))


def dropping():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 30), nn.Dropout(0.4), nn.Linear(30, 10))


class Linear(nn.Linear):
    """A linear classifier whose subclasses each do one thing to its logits."""

    def __init__(self):
        super().__init__(64, 10)
        self.calls = 0

    def forward(self, x):
        return self.then(super().forward(x.flatten(1)))


class Centred(Linear):
    def then(self, logits):
        return logits - logits.mean(0)


class Branching(Linear):
    def then(self, logits):
        return logits / 2 if logits.max() > 3 else logits


class Noisy(Linear):
    def then(self, logits):
        return logits + torch.randn(logits.shape) / 1e6


class Skipping(Linear):
    def then(self, logits):
        return logits * 2 if random.random() < 1e-9 else logits


class Counting(Linear):
    def then(self, logits):
        self.calls += 1
        return logits * (1 + 1e-9 * self.calls)


class Clip(torch.autograd.Function):
    forward, backward = staticmethod(lambda _, x: x * 1), staticmethod(lambda _, gradient: gradient.clamp(-99, 99))


class OwnGradient(Linear):
    def then(self, logits):
        return Clip.apply(logits)


class Hooked(Linear):
    def __init__(self):
        super().__init__()
        self.weight.register_hook(lambda gradient: gradient.clamp(-99, 99))

    def then(self, logits):
        return logits


class Aliased(Linear):
    def then(self, logits):
        shifted = logits * 1
        shifted.view(-1).mul_(3)
        return shifted


class OwnGenerator(Linear):
    rng = np.random.default_rng(0)

    def then(self, logits):
        return logits + self.rng.normal() / 100


SEEN = []


class Logging(Linear):
    def then(self, logits):
        SEEN.append(len(logits))
        return logits


class Waiting(Linear):
    def then(self, logits):
        while Path("pause").exists():
            pass
        return logits


class Printing(Linear):
    def then(self, logits):
        print(end="")
        return logits
