"""The runs that the figures use, on public data, at sizes that two cores can train."""

import argparse
from pathlib import Path

from torch import nn

from fedunlearn.cli.options import key_and_value
from fedunlearn.settings.loading import load
from fedunlearn.simulations.demo import EXPERIMENT

CNN = {"model.name": "cnn", "local.momentum": 0.9, "local.lr": 0.01}
TRANSFORMER = {"model.name": "transformer"}
ADAM = {"local.optimizer": "adam", "local.lr": 0.002}
ADAPTERS = {
    "model.name": "hf:google/bert_uncased_L-2_H-128_A-2",
    "model.tune": "adapters",
    "data.shape": "24",
    "data.limit": 3000,
    "local.lr": 0.003,
    "local.batch-size": 16,
}
MANY = {"data.limit": 30000, "data.clients": 100, "fraction": 0.1, "rounds": 200}
CONVERGED = {
    "data.limit": 2400,
    "data.clients": 8,
    "data.alpha": 100,
    "rounds": 50,
    "local.lr": 0.15,
    "local.epochs": 4,
}
DEVICES = {"data.limit": 10000, "data.clients": 100, "local.lr": 0.2, "local.epochs": 2}
LARGE = {"model.name": "cases:wide_mlp", "data.limit": 6000, "rounds": 20, "local.batch-size": 64, "local.lr": 0.2}
# The experiment file, the name in the data folder, and any other settings.
CASES = {
    "digits": ("digits-backdoor.toml", None, {}),
    "digits-undertrained": (None, None, {}),
    "digits-cnn": ("digits-backdoor.toml", None, CNN | {"local.lr": 0.02, "local.epochs": 1}),
    "mnist": (None, "mnist.npz", {"data.limit": 12000}),
    "mnist-mlp": (None, "mnist.npz", {}),
    "mnist-cnn": (None, "mnist.npz", CNN),
    "mnist-large": (None, "mnist.npz", LARGE),
    "cifar10": ("cifar10.toml", "cifar10-18k", {}),
    "cifar10-resnet": ("cifar10.toml", "cifar10-18k", {"model.name": "resnet", "data.limit": 8000, "rounds": 30}),
    "ag-news": ("ag-news.toml", "ag-news-7600.csv", {}),
    "ag-news-sgd": ("ag-news.toml", "ag-news-7600.csv", TRANSFORMER),
    "ag-news-adam": ("ag-news.toml", "ag-news-7600.csv", TRANSFORMER | ADAM),
    "ag-news-adapters": ("ag-news.toml", "ag-news-7600.csv", ADAM | ADAPTERS),
    "mnist-many": (None, "mnist.npz", MANY),
    "mnist-skewed": (None, "mnist.npz", {"data.limit": 12000, "data.alpha": 0.1}),
    # forgetting.py deals the rows of these out itself.
    "mnist-lopsided": (None, "mnist.npz", {"data.limit": 12000}),
    "converged": (None, "mnist.npz", CONVERGED),
    "devices": (None, "mnist.npz", DEVICES | {"rounds": 80, "fraction": 0.3}),
    "crowd": (None, "mnist.npz", DEVICES),
}


def wide_mlp():
    """For MNIST, with 11.2 million parameters, which is ResNet-18's size."""
    layers = nn.Linear(784, 2800), nn.ReLU(), nn.Linear(2800, 3200), nn.ReLU(), nn.Linear(3200, 10)
    return nn.Sequential(nn.Flatten(), *layers)


def parser(description, cases, seeds=3):
    options = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("--data", type=Path, default="data", help="The folder of public data sets.")
    options.add_argument("--cases", nargs="+", choices=CASES, default=cases)
    options.add_argument("--seeds", type=int, default=seeds)
    options.add_argument("--first-seed", type=int, default=0)
    options.add_argument("--set", action="append", default=[], type=key_and_value, metavar="KEY=VALUE")
    return options


def seeds(arguments):
    return range(arguments.first_seed, arguments.first_seed + arguments.seeds)


def settings_for(case, arguments, **more):
    """`more` are settings, with `__` for a dot. Those from `--set` come last."""
    experiment, file, changes = CASES[case]
    changes = changes | ({"data.source": arguments.data.resolve() / file} if file else {})
    changes |= {key.replace("__", ".").replace("_", "-"): value for key, value in more.items()} | dict(arguments.set)
    return load(experiment and EXPERIMENT.with_name(experiment), changes, None, Path.cwd()).settings.dotted()
