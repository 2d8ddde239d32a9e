"""The public data sets that the figures use, each with a model and settings that two cores can train."""

from pathlib import Path

from fedunlearn.settings.loading import load
from simulations.demo import EXPERIMENT

# The experiment file, the name in the data folder, and any other settings.
DATA_SETS = {
    "digits": ("digits-backdoor.toml", None, {}),
    "mnist": (None, "mnist.npz", {"data.limit": 12000}),
    "cifar10": ("cifar10.toml", "cifar10-18k", {}),
    "ag-news": ("ag-news.toml", "ag-news-7600.csv", {}),
}


def settings_for(name, data):
    experiment, file, more = DATA_SETS[name]
    source = {"data.source": data.resolve() / file} if file else {}
    return load(experiment and EXPERIMENT.with_name(experiment), source | more, None, Path.cwd()).settings.dotted()
