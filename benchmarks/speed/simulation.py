"""Simulation against pfl, with our round log on. Seconds a round."""

import json
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

from workloads import export, mnist_settings, our_pace, pace

from fedunlearn.system import compute
from fedunlearn.system.processes import free_port

UNEVEN, ADAM = {"data.partition": "dirichlet"}, {"local.optimizer": "adam", "local.lr": 0.002}
WORK = {
    "MLP, 100 of 1,000": ("mlp", 1000, 100, 100, {}),
    "LeNet, 100 of 1,000": ("lenet", 1000, 100, 15, {}),
    "MLP, 10 large": ("mlp", 10, 10, 10, {}),
    "LeNet, 10 large": ("lenet", 10, 10, 5, {"data.limit": 30_000}),
    "LeNet, 100 of 1,000 uneven": ("lenet", 1000, 100, 15, UNEVEN),
    "BatchNorm CNN, 100 of 1,000": ("cnn", 1000, 100, 15, {}),
    "BatchNorm CNN, 10 large uneven": ("cnn", 10, 10, 5, UNEVEN | {"data.limit": 20_000}),
    "transformer with Adam, 50 of 100": ("transformer", 100, 50, 10, ADAM),
}
REPEATS = 3


def work_settings(mnist, model, clients, cohort, rounds, more):
    source = mnist.with_name("ag-news-7600.csv") if model == "transformer" else mnist
    return mnist_settings(source, model, clients, cohort, rounds) | more


def pfl_pace(work, processes, threads):
    several = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}", f"--master-port={free_port()}"]
    command = [sys.executable, *(several if processes > 1 else ()), Path(__file__).with_name("pfl_peer.py")]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": str(threads)}
    done = subprocess.run([*command, work, str(threads)], env=environment, capture_output=True, text=True)
    assert "\nends " in done.stdout, done.stderr  # several of its processes can abort as they exit, after the work
    return pace(json.loads(re.search(r"^ends (.*)", done.stdout, re.MULTILINE)[1]))


def measure(mnist, scratch):
    cores = compute.cores()
    for name, own in WORK.items():
        work = export(settings := work_settings(mnist, *own), scratch / "work.pt")
        # By turns, and with a process for each core, which is how pfl is fastest.
        pairs = [(our_pace(settings, scratch / "run"), pfl_pace(work, cores, 1)) for _ in range(REPEATS)]
        ours, theirs = map(statistics.median, zip(*pairs, strict=True))
        print(f"{name}: ours {ours:.3f}, pfl {theirs:.3f}: {theirs / ours:.2f} times", flush=True)
