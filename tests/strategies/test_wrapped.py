import importlib
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as flower
from safetensors.torch import load_file

import fedunlearn
from fedunlearn.flower.exchange import exchange
from fedunlearn.flower.names import NodeNames
from fedunlearn.storage.folder import is_run
from fedunlearn.storage.forget_request import ForgetRequest
from tests.nodes import Nodes, node_id

EXAMPLE = Path(__file__).parents[2] / "examples" / "flower-app"


def app_that_pulls(seen, named=True):
    """Each client moves the weights part of the way to a point of its own."""
    app = ClientApp()

    @app.train()
    def train(message, context):
        number, config = context.node_config["partition-id"], message.content["config"]
        seen.append((config["server-round"], number, config["lr"]))
        weights = message.content["arrays"].to_torch_state_dict()["w"]
        goal = torch.randn(3, 4, generator=torch.Generator().manual_seed(number))
        metrics = MetricRecord({"num-examples": 10 + number, "loss": float((goal - weights).square().mean())})
        arrays = ArrayRecord({"w": weights + config["lr"] * (goal - weights)})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        metrics = MetricRecord({"num-examples": 1, "who": context.node_config["partition-id"]})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return fedunlearn.identify(app) if named else app


def start(strategy, grid, rounds=4):
    return strategy.start(grid, ArrayRecord({"w": torch.ones(3, 4)}), rounds, train_config=ConfigRecord({"lr": 0.3}))


@pytest.mark.parametrize(
    "make",
    [
        flower.FedAvg,
        flower.FedMedian,
        lambda: flower.FedProx(proximal_mu=0.1),
        lambda: flower.FedTrimmedAvg(beta=0.2),
        lambda: flower.FedAvgM(server_learning_rate=0.7, server_momentum=0.6),
        lambda: flower.FedAdam(eta=0.05, beta_1=0.8),
    ],
)
def test_a_wrapped_strategy_gives_flowers_own_result(make, tmp_path):
    stock, wrapped = (start(s, Nodes(app_that_pulls([]))) for s in (make(), fedunlearn.wrap(make(), tmp_path)))
    torch.testing.assert_close(*(result.arrays.to_torch_state_dict()["w"].float() for result in (stock, wrapped)))
    assert wrapped.train_metrics_clientapp[4]["loss"] == pytest.approx(stock.train_metrics_clientapp[4]["loss"])
    assert wrapped.evaluate_metrics_clientapp[4]["who"] == pytest.approx(2)


def test_a_later_run_knows_the_clients_and_reruns_rounds_with_their_own_config(tmp_path):
    class Decaying(flower.FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            config["lr"] /= 2
            return super().configure_train(server_round, arrays, config, grid)

    first, second = [], []
    start(fedunlearn.wrap(Decaying(), tmp_path), Nodes(app_that_pulls(first)))
    run = fedunlearn.Run(tmp_path)
    for refused in (lambda: run.forget("4", samples=[1]), lambda: run.forget("4", method="fedup"), run.model):
        with pytest.raises(fedunlearn.Refused, match="wrapped app"):
            refused()
    with pytest.raises(fedunlearn.FedUnlearnError, match="is waiting"):  # nobody is online between runs
        run.forget("4")
    with run.folder.locked():
        run.submit(ForgetRequest(clients=["3"], method="retrain"))
    result = start(fedunlearn.wrap(Decaying(), tmp_path), Nodes(app_that_pulls(second), names="vwxyz"))
    assert [request.state for request in run.status().requests] == ["done", "done"]
    assert sorted(second) == sorted(call for call in first if call[1] < 3)
    reference = start(Decaying(), Nodes(app_that_pulls([]), names="abc"))
    torch.testing.assert_close(*(r.arrays.to_torch_state_dict()["w"] for r in (result, reference)))


def test_what_cannot_work_is_refused_at_the_start(tmp_path):
    class Own(flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            return super().aggregate_train(server_round, replies)

    for strategy in (Own(), flower.Krum(), flower.FedYogi()):
        with pytest.raises(fedunlearn.Refused, match="cannot be run again over the round log"):
            fedunlearn.wrap(strategy, tmp_path)
    with pytest.raises(fedunlearn.Refused, match=r"fedunlearn\.identify"):
        start(fedunlearn.wrap(flower.FedAvg(), tmp_path), Nodes(app_that_pulls([], named=False)))
    assert not list(tmp_path.iterdir())


class Tampered(Nodes):
    """`change(name, instruction, reply)` gives what a node sends in place of its reply."""

    def __init__(self, change, names="abc"):
        super().__init__(app_that_pulls([]), names)
        self.change = change

    def deliver(self, messages, timeout):
        for (name, message), reply in zip(messages, super().deliver(messages, timeout), strict=True):
            yield self.change(name, message, reply)


@pytest.mark.parametrize("kind", ["train", "evaluate"])
def test_one_sites_odd_metrics_cost_only_the_metrics(kind, tmp_path):
    def change(name, message, reply):
        if name == "a" and message.metadata.message_type == kind:
            reply.content["metrics"]["loss"] = [0.5, 0.25]
        return reply

    result = start(fedunlearn.wrap(flower.FedAvg(), tmp_path), Tampered(change), rounds=1)
    assert bool(result.train_metrics_clientapp) == (kind != "train")
    assert bool(result.evaluate_metrics_clientapp) == (kind != "evaluate")
    reference = start(flower.FedAvg(), Nodes(app_that_pulls([]), "abc"), rounds=1)
    torch.testing.assert_close(*(r.arrays.to_torch_state_dict()["w"] for r in (result, reference)))


@pytest.mark.parametrize("kind", ["query.identify", "evaluate"])
@pytest.mark.parametrize("site", [min("abc", key=node_id), max("abc", key=node_id)])
def test_one_sites_long_error_neither_stops_the_run_nor_fills_the_log(kind, site, tmp_path, capsys, caplog):
    def change(name, message, reply):
        fails = name == site and message.metadata.message_type == kind
        return Message(Error(2, "x" * 10**5), reply_to=message) if fails else reply

    assert start(fedunlearn.wrap(flower.FedAvg(), tmp_path), Tampered(change), rounds=1).evaluate_metrics_clientapp
    log = capsys.readouterr().err + caplog.text
    assert "x" * 400 in log and "x" * 401 not in log


def test_a_node_that_left_before_it_gave_its_name_is_asked_again():
    grid = Tampered(lambda name, message, reply: Message(Error(5, "gone"), reply_to=message) if name == "c" else reply)
    names = NodeNames(grid, 1)
    assert set(names.online()) == {"0", "1"}
    grid.names, grid.change = list("ab"), lambda name, message, reply: reply
    names.online()
    grid.names.append("c")
    assert set(names.online()) == {"0", "1", "2"}


def test_a_config_with_bytes_is_sent_again_as_it_was(tmp_path):
    config, sent = {"lr": 0.3, "key": b"\xff", "keys": [b"a", b"b"]}, []

    def note(name, message, reply):
        if message.metadata.message_type == "train":
            sent.append(dict(message.content["config"]))
        return reply

    def run(config):
        arrays = ArrayRecord({"w": torch.ones(3, 4)})
        fedunlearn.wrap(flower.FedAvg(), tmp_path).start(Tampered(note), arrays, 1, train_config=ConfigRecord(config))

    run(config)
    with (stored := fedunlearn.Run(tmp_path)).folder.locked():
        stored.submit(ForgetRequest(clients=["2"], method="retrain"))
    run({})
    assert sent == [config | {"server-round": 1}] * 5


def test_a_message_outlives_its_timeout_and_a_reply_that_has_come_is_not_lost_to_it():
    grid = Tampered(lambda name, message, reply: time.sleep(0.02) or reply)
    for timeout in (0.01, 1e6):
        message = Message(RecordDict(), node_id("a"), "evaluate")
        (reply,) = exchange(grid, [message], timeout)
        assert reply is not None and message.metadata.ttl >= timeout


def test_the_quickstart_app_forgets_its_poisoner_under_a_real_flwr_run(tmp_path, wait_for, monkeypatch):
    assert sum(path.read_text().count("  # added") for path in EXAMPLE.glob("*/*.py")) == 4
    project, out = shutil.copytree(EXAMPLE, tmp_path / "app"), tmp_path / "run"
    monkeypatch.syspath_prepend(project)
    task = importlib.import_module("quickstart.task")

    def score():
        run.export(tmp_path / "m.safetensors")
        (net := task.make_net()).load_state_dict(load_file(tmp_path / "m.safetensors"))
        return task.score(net)

    command = [sys.executable, "-m", "fedunlearn.simulations.quiet_flwr", "run", ".", "--stream"]
    command += ["--run-config", f"out='{out}' serve='127.0.0.1:0'", "--federation-config", "num-supernodes=5"]
    with subprocess.Popen(command, cwd=project) as flwr:
        try:
            wait_for(lambda: flwr.poll() is not None or (is_run(out) and fedunlearn.Run(out).status().rounds == 20))
            run = fedunlearn.Run(out)
            before, receipt = score(), run.forget("3")
        finally:
            flwr.terminate()
    after = score()
    assert receipt.details["checked"] and before["backdoor"] > 0.5 and after["backdoor"] < 0.05
    assert after["accuracy"] > before["accuracy"] - 0.03
