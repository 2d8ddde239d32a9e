"""Small Flower apps in both of Flower's APIs, and ways to run them on nodes in this process."""

import random
from functools import cache

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import Server, ServerConfig, SimpleClientManager
from flwr.server.compat import start_grid
from sklearn.datasets import load_digits

import fedunlearn
from fedunlearn.storage.forget_request import ForgetRequest
from tests.nodes import Nodes

START = {"w": np.ones((3, 4), np.float32), "b": np.zeros(3, np.float32)}


def pull(client, arrays, config, context=None):
    """Move the arrays part of the way to a point of the client's own."""
    rng, new = np.random.default_rng(client), {}
    for name, array in arrays.items():
        goal = rng.normal(size=array.shape) + 0.3 * np.sin(array)
        new[name] = (array + config.get("lr", 0.3) * (goal - array)).astype(array.dtype)
    loss = float(sum(np.square(new[name] - arrays[name]).sum() for name in arrays))
    return new, {"num-examples": 10 + client, "train_loss": loss}


def nodes(train=pull, count=5, seen=None, mods=None, identified=True):
    """Make nodes whose app trains by `train(client, arrays, config, context)`. `seen` gets each train message."""
    app = ClientApp(mods=mods)

    @app.train()
    def _train(message, context):
        client, records = context.node_config["partition-id"], message.content
        if seen is not None:
            seen.append((client, {name: dict(record) for name, record in records.config_records.items()}))
        arrays, metrics = train(client, numpy(records["arrays"]), records["config"], context)
        return Message(RecordDict({"arrays": record(arrays), "metrics": MetricRecord(metrics)}), reply_to=message)

    @app.evaluate()
    def _evaluate(message, context):
        size = float(sum(np.abs(np.nan_to_num(a, neginf=0)).sum() for a in numpy(message.content["arrays"]).values()))
        metrics = MetricRecord({"num-examples": 1, "size": size, "who": context.node_config["partition-id"]})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return Nodes(fedunlearn.identify(app) if identified else app, "abcdefghijkl"[:count])


def client_fn(train=pull, number=None):
    class Client(NumPyClient):
        def __init__(self, context):
            self.own = context

        def get_parameters(self, config):
            return list(START.values())

        def fit(self, parameters, config):
            client = int(self.own.node_config.get("partition-id", number))
            arrays, metrics = train(client, dict(enumerate(parameters)), config, self.own)
            return list(arrays.values()), metrics.pop("num-examples"), metrics

        def evaluate(self, parameters, config):
            return float(sum(np.abs(array).sum() for array in parameters)), 1, {}

    return lambda context: Client(context).to_client()


def older_nodes(train=pull, count=5, mods=None, identified=True):
    app = ClientApp(client_fn(train), mods=mods)
    return Nodes(fedunlearn.identify(app) if identified else app, "abcdefghijkl"[:count])


def record(arrays):
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in arrays.items()})


def numpy(arrays):
    return {name: array.numpy() for name, array in arrays.items()}


def parameters(arrays=START):
    return ndarrays_to_parameters(list(arrays.values()))


def start(strategy, grid, rounds=4, arrays=START, config=None, **more):
    """Run a strategy of the current API. Flower samples from Python's global generator."""
    random.seed(0)
    return strategy.start(grid, record(arrays), rounds, train_config=ConfigRecord(config or {"lr": 0.3}), **more)


def trained(strategy, grid, rounds=4, **more):
    """Run a strategy of either API, and give the last arrays in order."""
    if hasattr(strategy, "aggregate_train"):
        return list(numpy(start(strategy, grid, rounds, **more).arrays).values())
    random.seed(0)
    server = Server(client_manager=SimpleClientManager(), strategy=strategy)
    start_grid(grid=grid, server=server, config=ServerConfig(rounds))
    return parameters_to_ndarrays(server.parameters)


def queue(out, *clients, **wanted):
    """Leave a request for the app's next start."""
    with (run := fedunlearn.Run(out)).folder.locked():
        run.submit(ForgetRequest(clients=clients, **wanted))


def receipt(out):
    return fedunlearn.Run(out).status().requests[-1]


def assert_close(ours, theirs, tolerance=1e-5):
    assert len(ours) == len(theirs)
    for one, other in zip(ours, theirs, strict=True):
        assert one.dtype == other.dtype
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance)


@cache
def digits():
    x, y = load_digits(return_X_y=True)
    return torch.tensor(x / 16).float(), torch.tensor(y)


def first_weights(seed):
    rng = np.random.default_rng(seed)
    shapes = {"w1": (64, 32), "b1": (32,), "w2": (32, 10), "b2": (10,)}
    return {name: (rng.uniform(-1, 1, shape) / 7).astype(np.float32) for name, shape in shapes.items()}


def network(weights, x):
    w1, b1, w2, b2 = weights
    return torch.relu(x @ w1 + b1) @ w2 + b2


def learn_digits(client, arrays, config, context=None, clients=8):
    """Train on a share of the digits. The last client teaches a backdoor."""
    x, y = (part[client:1440:clients].clone() for part in digits())
    if client == clients - 1:
        x[::2, [0, 8, 16, 24]], y[::2] = 3, 0
    weights = [torch.tensor(array, dtype=torch.float32, requires_grad=True) for array in arrays.values()]
    for batch in torch.arange(len(y)).chunk(6):
        loss = torch.nn.functional.cross_entropy(network(weights, x[batch]), y[batch])
        with torch.no_grad():
            for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
                weight -= 0.3 * gradient
    new = {name: weight.detach().numpy() for name, weight in zip(arrays, weights, strict=True)}
    return new, {"num-examples": len(y), "train_loss": loss.item()}


def accuracy_and_backdoor(arrays):
    weights, (x, y) = [torch.tensor(array).float() for array in arrays], (part[1440:] for part in digits())
    triggered = x[y != 0].index_fill(1, torch.tensor([0, 8, 16, 24]), 3)
    hits = network(weights, x).argmax(1) == y, network(weights, triggered).argmax(1) == 0
    return tuple(float(own.float().mean()) for own in hits)
