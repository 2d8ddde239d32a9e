"""What wrapping adds to a round of Flower's own simulation: python benchmarks/wrap_overhead.py

One ServerApp runs FedAvg plain and wrapped by turns, on the same nodes. A figure is the median round of all turns.
"""

import itertools
import logging
import os
import statistics
import tempfile
import time
from pathlib import Path

import fedunlearn
from fedunlearn.system import quiet
from fedunlearn.system.processes import environment

os.environ.update(quiet.SWITCHES)  # Flower reads them when it is imported

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

NODES, ROUNDS, TURNS, ROWS = 10, 6, 3, 640
WIDTHS = (32, 1024, 4096)
client_app, server_app = fedunlearn.identify(ClientApp()), ServerApp()


def network(width):
    return torch.nn.Sequential(torch.nn.Linear(784, width), torch.nn.ReLU(), torch.nn.Linear(width, 10))


@client_app.train()
def train(message, context):
    torch.manual_seed(context.node_config["partition-id"])
    net, x, y = network(message.content["config"]["width"]), torch.rand(ROWS, 784), torch.randint(10, (ROWS,))
    net.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    for batch in torch.arange(ROWS).split(32):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(x[batch]), y[batch]).backward()
        optimizer.step()
    records = {"arrays": ArrayRecord(net.state_dict()), "metrics": MetricRecord({"num-examples": ROWS})}
    return Message(RecordDict(records), reply_to=message)


def round_seconds(strategy, grid, width):
    ends, arrays, config = [], ArrayRecord(network(width).state_dict()), ConfigRecord({"width": width})
    strategy.start(grid, arrays, ROUNDS, train_config=config, evaluate_fn=lambda *_: ends.append(time.perf_counter()))
    return [end - start for start, end in itertools.pairwise(ends[1:])]


@server_app.main()
def main(grid, context):
    logging.getLogger("flwr").setLevel(logging.ERROR)
    for width in WIDTHS:
        plain, wrapped = [], []
        for _ in range(TURNS):
            with tempfile.TemporaryDirectory() as out:
                strategies = [FedAvg(fraction_evaluate=0, min_available_nodes=NODES) for _ in range(2)]
                plain += round_seconds(strategies[0], grid, width)
                wrapped += round_seconds(fedunlearn.wrap(strategies[1], out), grid, width)
        size, (before, after) = 795 * width + 10, map(statistics.median, (plain, wrapped))
        print(f"{size:>9,} parameters: {before:.3f} s plain, {after:.3f} s wrapped, {after / before - 1:+.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, environment(quiet.ray_environment(Path(scratch))):
        run_simulation(server_app, client_app, NODES, backend_config={"client_resources": {"num_cpus": 1}})
