"""Apps that `start_simulation` runs on Ray, or `start_server` over gRPC. Each has a process to itself."""

import json
import os
import subprocess
import sys

import pytest

from fedunlearn.system import quiet

APP = """
import sys, threading
import flwr, fedunlearn
from flwr.server.strategy import FedAvgM
from fedunlearn.system.processes import free_port
from tests.strategies.wrapped import apps
from tests.strategies.wrapped.test_trust import remembering

def strategy():
    return FedAvgM(server_momentum=0.5, min_available_clients=3, initial_parameters=apps.parameters())

def with_simulation(wrapped):
    flwr.simulation.start_simulation(
        client_fn=fedunlearn.identify(apps.client_fn(remembering)), num_clients=4, strategy=wrapped,
        config=flwr.server.ServerConfig(3),
        ray_init_args={"include_dashboard": False, "num_cpus": 1, "address": "local"},
    )

def with_grpc(wrapped):
    address = f"127.0.0.1:{free_port()}"
    for client in range(4):
        client_fn = fedunlearn.identify(apps.client_fn(remembering, client), name=str(client))
        arguments = {"server_address": address, "client_fn": client_fn, "insecure": True, "max_retries": 50}
        threading.Timer(0.5, flwr.client.start_client, kwargs=arguments).start()
    wrapped.min_available_clients = 4
    flwr.server.start_server(server_address=address, config=flwr.server.ServerConfig(3), strategy=wrapped)

heard = []
run = lambda: globals()[sys.argv[1]](fedunlearn.wrap(strategy(), "run", on_erasure=lambda a, _: heard.append(a)))
run()
apps.queue("run", "3")
run()
apps.assert_close(heard[0].to_numpy_ndarrays(), apps.trained(strategy(), apps.older_nodes(remembering, 3), 3))
print(apps.receipt("run").model_dump_json())
"""


@pytest.mark.parametrize("way", ["with_simulation", "with_grpc"])
def test_it_forgets_at_its_next_start(way, tmp_path):
    command, environment = [sys.executable, "-c", APP, way], os.environ | quiet.ray_environment(tmp_path)
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr[-3000:]
    receipt = json.loads(done.stdout.splitlines()[-1])
    assert (receipt["method"], receipt["guarantee"]) == ("retrain", "exact")
