import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import fedunlearn
from fedunlearn.storage.folder import is_run
from fedunlearn.storage.rounds import RoundLog
from fedunlearn.system import quiet
from fedunlearn.system.processes import free_port

NODES = """
import sys
from ray.cluster_utils import Cluster

small = {"object_store_memory": 10**8}
cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False, **small})
second = cluster.add_node(num_cpus=2, **small)
print(cluster.address, second.all_processes["raylet"][0].process.pid, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture
def cluster():
    """Two Ray nodes on loopback, with one core and two. Yields the environment that names them, and the second's id."""
    with tempfile.TemporaryDirectory() as scratch:
        switches = quiet.ray_environment(Path(scratch)) | {"RAY_TMPDIR": scratch}  # so that no other Ray finds them
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", NODES], env=os.environ | switches, **pipes) as nodes:
            address, second = nodes.stdout.readline().split()
            yield switches | {"RAY_ADDRESS": address}, int(second)


def test_a_run_on_two_nodes_loses_one_and_ends_with_the_same_bytes(
    cluster, train, spawn, wait_for, small_flags, tmp_path
):
    (environment, second), out = cluster, tmp_path / "on-ray"
    flags = [*small_flags, "--set=rounds=60", "--set=local.train=tests.models:say_where", "--engine", "ray", "--json"]
    process = spawn("train", "--out", out, *flags, env=environment)
    wait_for(lambda: is_run(out))
    log = RoundLog(fedunlearn.Run(out).folder)

    def workers(number):
        return {stats.loss for stats in log.cohort(number).values()}

    wait_for(lambda: process.poll() is not None or (log.rounds and len(workers(log.rounds)) == 3))
    os.kill(second, signal.SIGKILL)
    killed_at, said = log.rounds, process.communicate()[0]
    assert process.returncode == 0, process.log.read_text()
    assert killed_at < 60 and len(workers(60)) == 1 and json.loads(said)["dropped_replies"] == []
    assert json.loads(said)["model_sha256"] == train(rounds=60, local__train="tests.models:say_where").model_sha256


def test_an_address_where_no_ray_runs_is_refused_at_once(cli, small_flags):
    address = f"127.0.0.1:{free_port()}"
    said = cli("train", "--out", "run", *small_flags, "--engine", "ray", env={"RAY_ADDRESS": address}, code=2)
    assert address in said and "RAY_ADDRESS" in said
