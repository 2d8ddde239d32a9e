"""Server-only erasure at ResNet-18's size, with made-up updates, against copying the log once."""

import itertools
import os
import shutil
from pathlib import Path

import torch
from torch import nn
from workloads import timed, watched

from fedunlearn.core.trajectory import ClientStats
from fedunlearn.data.sources import open_source
from fedunlearn.settings import loading
from fedunlearn.simulations.training import plan
from fedunlearn.storage import disk
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.rounds import Round
from fedunlearn.strategies.averaging import Averaging
from fedunlearn.strategies.publishing import publish

ROUNDS, CLIENTS = 50, 10


def network():
    """ResNet-18's convolutions, without the shortcuts."""
    widths = [1, *[64] * 5, *[128] * 4, *[256] * 4, *[512] * 4]
    layers = [(nn.Conv2d(a, b, 3, padding=1, bias=False), nn.BatchNorm2d(b)) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*layers), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))


def made_up(path):
    experiment = loading.load(None, {"model.name": "large:network", "rounds": ROUNDS}, None, Path(__file__).parent)
    folder = RunFolder.create(path, plan(experiment, open_source(experiment.settings))[0])
    strategy = Averaging(folder)
    strategy.prepare()
    log, cohort = strategy.log, {str(client): ClientStats(100, 1.0) for client in range(CLIENTS)}
    point, stock = log.checkpoint(0), 1e-3 * torch.randn(2 * log.layout.size)
    for number in range(1, ROUNDS + 1):
        starts = torch.randint(log.layout.size, (CLIENTS,)).tolist()
        updates = torch.stack([stock[start : start + log.layout.size] for start in starts])
        point = log.step(point, updates.mean(0))
        publish(folder, log.stage(Round(number, cohort, updates, point), exact=True))
    return folder


def copy(store, target):
    for path in shutil.copytree(store, target, copy_function=read_and_write).iterdir():
        disk.sync(path)


def read_and_write(source, target):
    with Path(source).open("rb") as reader, Path(target).open("wb") as writer:
        shutil.copyfileobj(reader, writer, 2**20)


def measure(mnist, scratch):
    folder = made_up(scratch / "run")
    size = sum(path.stat().st_size for path in folder.store.folder.iterdir())
    copying = timed(copy, folder.store.folder, scratch / "copy")
    shutil.rmtree(scratch / "copy")
    os.sync()
    _, memory = watched("forget", folder.path, "--client", "3", "--replay", "0")
    seconds = folder.requests.all()[0].seconds
    print(
        f"{folder.config.layout.weights_size:,} parameters, {size / 1e9:.1f} GB of log: copying {copying:.1f} s, "
        f"erasure {seconds:.1f} s: {seconds / copying:.1f} times, in {max(memory) / 1e9:.2f} GB",
        flush=True,
    )
