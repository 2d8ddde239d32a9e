"""`flwr run` against a stock Flower app with a node for each client. Seconds a round."""

import json
import shutil
import subprocess
import sys

from workloads import ROOT, STOCK_APP, export, mnist_settings, pace, stored_pace

from fedunlearn.system import compute

ROUNDS = {100: (30, 10), 1000: (8, 3)}
"""By clients: ours, and the stock app's."""


def flwr_run(project, config, nodes):
    config = " ".join(f"{key}={json.dumps(value)}" for key, value in config.items())
    options = ["--run-config", config, "--federation-config", f"num-supernodes={nodes} client-resources-num-cpus=1"]
    command = [sys.executable, "-m", "fedunlearn.simulations.quiet_flwr", "run", project, "--stream", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def measure(mnist, scratch):
    project = scratch / "project"
    for name in ("fedunlearn", "strategies", "clients", "simulations"):
        shutil.copytree(ROOT / name, project / name)
    shutil.copy(ROOT / "pyproject.toml", project)
    for clients, (our_rounds, their_rounds) in ROUNDS.items():
        settings = mnist_settings(mnist, "mlp", clients, clients, our_rounds) | {"data.limit": 60 * clients}
        out = scratch / f"run{clients}"
        plain = {"demo": False, "scenario.name": "none", "local.epochs": 1, "local.lr": 0.05, "out": str(out)}
        flwr_run(project, settings | plain, compute.cores())
        export(settings | {"rounds": their_rounds}, scratch / "work.pt")
        flwr_run(STOCK_APP, {"work": str(scratch)}, clients)
        ours, theirs = stored_pace(out), pace(json.loads((scratch / "ends.json").read_text()))
        print(f"{clients} clients: ours {ours:.3f}, stock {theirs:.2f}: {theirs / ours:.1f} times", flush=True)
