"""Each command, Python call and HTTP call, on a small and a large run. Seconds."""

import os
import shutil
import statistics
import subprocess
import sys

import httpx
import numpy as np
from workloads import flags, timed, watched

import fedunlearn
from fedunlearn.system.processes import child, free_port, wait_for_port

TOKEN = "a token for this benchmark alone"


def by_command(run, settings, inputs):
    steps = {
        "train": ["train", "--out", run, *flags(settings)],
        "status": ["status", run],
        "verify": ["verify", run],
        "predict": ["predict", run, inputs, "--out", run.with_suffix(".npy")],
        "export": ["export", run, run.with_suffix(".safetensors")],
        "forget --dry-run": ["forget", run, "--client", "1", "--dry-run"],
        "forget --replay 0": ["forget", run, "--client", "1", "--replay", "0"],
        "forget": ["forget", run, "--client", "2"],
        "forget --class": ["forget", run, "--class", "7"],
    }
    return {name: watched(*arguments)[0] for name, arguments in steps.items()}


def by_python(path, inputs):
    run = fedunlearn.Run(path)
    calls = {
        "status": run.status,
        "verify": run.verify,
        "predict": lambda: run.predict(inputs),
        "forget": lambda: run.forget("3"),
    }
    return {name: timed(call) for name, call in calls.items()}


def by_http(run):
    port, environment = free_port(), os.environ | {"FEDUNLEARN_TOKEN": TOKEN}
    serve = [sys.executable, "-m", "fedunlearn", "serve", run, "--port", str(port)]
    url, headers = f"http://127.0.0.1:{port}", {"Authorization": f"Bearer {TOKEN}"}
    with child(serve, environment, subprocess.DEVNULL) as server, httpx.Client(headers=headers) as client:
        wait_for_port(port, server)

        def get(path):
            client.get(url + path).raise_for_status()

        paths = ("/v1/status", "/v1/requests", "/v1/model", "/metrics")
        seconds = {path: statistics.median(timed(get, path) for _ in range(9)) for path in paths}
        return seconds | {"forget": timed(fedunlearn.Client(url, TOKEN).forget, "4")}


def measure(mnist, scratch):
    np.save(scratch / "rows.npy", np.load(mnist)["x_test"])
    large = {"data.source": mnist, "data.clients": 200, "fraction": 0.25, "rounds": 60}
    for name, settings, inputs in (("small", {}, "digits"), ("large", large, scratch / "rows.npy")):
        run = scratch / name
        ways = {"command": by_command(run, settings, inputs), "Python": by_python(run, inputs), "HTTP": by_http(run)}
        for way, seconds in ways.items():
            print(f"{name}, {way}: {', '.join(f'{step} {value:.3f}' for step, value in seconds.items())}", flush=True)
        shutil.rmtree(run)
