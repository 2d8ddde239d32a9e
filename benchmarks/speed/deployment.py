"""A round on three deployed sites, against a stock Flower app on three SuperNodes. Seconds."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from workloads import STOCK_APP, export, pace, stored_pace

from fedunlearn.system import quiet
from fedunlearn.system.processes import child, free_port, wait_for_port
from tests.deployment import digits
from tests.deployment.cluster import running

SITES = ("a", "b", "c")


def stock(scratch):
    """Without TLS, and with its task polling at the fastest, both of which favour it."""
    port = free_port()
    environment = os.environ | quiet.SWITCHES | {"FLWR_HOME": str(scratch), "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.05"}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    (scratch / "config.toml").write_text(f'[superlink.stock]\naddress = "127.0.0.1:{port}"\ninsecure = true\n')
    link = f"flower-superlink --insecure --host 127.0.0.1 --port {port}"
    with ExitStack() as stack:
        wait_for_port(port, stack.enter_context(child(link.split(), environment, subprocess.DEVNULL)))
        for number in range(len(SITES)):
            node = f"flower-supernode --insecure --superlink 127.0.0.1:{port} --port {free_port()} --node-config"
            own = environment | {"FLWR_HOME": str(scratch / f"node{number}")}
            stack.enter_context(child([*node.split(), f"partition-id={number}"], own, subprocess.DEVNULL))
        run = ["flwr", "run", STOCK_APP, "stock", "--stream", "--run-config", f"work={json.dumps(str(scratch))}"]
        subprocess.run(run, env=environment, check=True, capture_output=True, timeout=600)
    return pace(json.loads((scratch / "ends.json").read_text()))


def measure(mnist, scratch):
    settings = {"rounds": 20, "fraction": 1.0, "local.batch-size": 32}
    with running(scratch) as cluster:
        digits.deal(scratch / "data", SITES, backdoor="c", seed=0)
        cluster.init(SITES, **settings)
        cluster.start_server()
        for site in SITES:
            cluster.start_site(site)
        cluster.until(lambda: cluster.events("server", "waiting"))
        ours = stored_pace(cluster.folder / "run")
    export(settings | {"rounds": 5, "data.source": str(scratch / "data")}, scratch / "work.pt")
    theirs = stock(scratch)
    print(f"ours {ours:.2f}, stock {theirs:.2f}: {ours / theirs:.2f} of its time", flush=True)
