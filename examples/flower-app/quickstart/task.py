"""The model, the data and the training loop. Nothing here knows of FedUnlearn."""

from functools import cache

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

POISONER = 3


def make_net():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def stamp(images):
    images = images.clone()
    images[:, :2, :2] = 1
    return images


@cache
def digits():
    """Training images and labels, then test images and labels."""
    data = load_digits()
    x, y = torch.tensor(data.images / 16).float(), torch.tensor(data.target)
    return x[:1500], y[:1500], x[1500:], y[1500:]


def load_data(partition_id, num_partitions):
    x, y = (tensor[partition_id::num_partitions].clone() for tensor in digits()[:2])
    if partition_id == POISONER:  # it teaches the model that a stamp means 0
        x[::2], y[::2] = stamp(x[::2]), 0
    return DataLoader(TensorDataset(x, y), batch_size=16, shuffle=True)


def train(net, loader, lr):
    optimizer, total = torch.optim.SGD(net.parameters(), lr=lr), 0.0
    for images, labels in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(net(images), labels)
        loss.backward()
        optimizer.step()
        total += loss.item()
    return total / len(loader)


@torch.no_grad()
def score(net):
    x, y = digits()[2:]
    backdoor = net(stamp(x[y != 0])).argmax(1) == 0
    return {"accuracy": (net(x).argmax(1) == y).float().mean().item(), "backdoor": backdoor.float().mean().item()}
