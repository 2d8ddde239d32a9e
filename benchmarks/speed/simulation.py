"""Simulation against pfl, and what the round log costs. Seconds a round."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import torch
from workloads import export, mnist_settings, our_pace, pace

from fedunlearn.system import compute
from fedunlearn.system.processes import free_port

WORK = {
    "MLP, 100 of 1,000": ("mlp", 1000, 100, 100),
    "LeNet, 100 of 1,000": ("lenet", 1000, 100, 30),
    "MLP, 10 large": ("mlp", 10, 10, 15),
    "LeNet, 10 large": ("lenet", 10, 10, 5),
}


def pfl_pace(work, processes, threads):
    several = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}", f"--master-port={free_port()}"]
    command = [sys.executable, *(several if processes > 1 else ()), Path(__file__).with_name("pfl_peer.py")]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": str(threads)}
    done = subprocess.run([*command, work, str(threads)], env=environment, capture_output=True, text=True)
    assert "\nends " in done.stdout, done.stderr  # several of its processes can abort as they exit, after the work
    return pace(json.loads(re.search(r"^ends (.*)", done.stdout, re.MULTILINE)[1]))


def measure(mnist, scratch):
    cores = compute.cores()
    for name, (model, clients, cohort, rounds) in WORK.items():
        settings = mnist_settings(mnist, model, clients, cohort, rounds)
        work = export(settings, scratch / "work.pt")
        theirs = {shape: pfl_pace(work, *shape) for shape in ((1, 1), (1, cores), (cores, 1))}
        (ours, size), (unlogged, _), (alone, _) = (
            our_pace(settings | more, scratch / "run") for more in ({}, {"log.precision": "none"}, {"workers": 1})
        )
        best, parameters = min(theirs, key=theirs.get), torch.load(work, weights_only=False)["model"].parameters()
        floats = 4 * rounds * cohort * sum(p.numel() for p in parameters)
        print(
            f"{name}: ours {ours:.3f}, pfl {theirs[best]:.3f} ({best[0]} processes of {best[1]} threads): "
            f"{theirs[best] / ours:.2f} times. One worker each: {alone:.3f} and {theirs[1, 1]:.3f}: "
            f"{theirs[1, 1] / alone:.2f} times. "
            f"The log: {ours / unlogged - 1:+.0%} time, {size / floats:.2f} of float32.",
            flush=True,
        )
