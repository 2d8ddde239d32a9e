"""An app that works in Flower works wrapped, and gives the same result."""

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import FitIns
from flwr.server import strategy as older
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy import FedAvg
from safetensors.numpy import load_file

import fedunlearn
from tests.nodes import node_id
from tests.strategies.wrapped import apps
from tests.strategies.wrapped.apps import START, assert_close, nodes, numpy, pull, queue, receipt, start, trained


def with_metrics(**metrics):
    return lambda client, *more: (pull(client, *more)[0], {n: v(client) for n, v in metrics.items()})


def keeping(*names):
    """Train all arrays but these, which go back as they came."""

    def train(client, arrays, *more):
        new, metrics = pull(client, {n: a for n, a in arrays.items() if n not in names}, *more)
        return {name: new.get(name, array) for name, array in arrays.items()}, metrics

    return train


def fails_in_round_2(client, arrays, config, context):
    if config["server-round"] == 2:
        raise OSError("blip")
    return pull(client, arrays, config)


def halves_the_rate(message, context, call_next):
    assert set(message.content) == {"arrays", "config"} and "fedunlearn" not in message.content["config"]
    if message.metadata.message_type == "train":
        message.content["config"]["lr"] /= 2
    return call_next(message, context)


class PerNode(FedAvg):
    """Gives each node a config of its own, and another record."""

    def configure_train(self, server_round, arrays, config, grid):
        def content(node):
            own = ConfigRecord({"server-round": server_round, "lr": 0.1 + node % 7 / 10})
            return RecordDict({"arrays": arrays, "config": own, "extra": ConfigRecord({"key": b"\xff"})})

        return [Message(content(node), node, "train") for node in grid.get_node_ids()]


class Decaying(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        config["lr"] *= 0.8
        return super().configure_train(server_round, arrays, config, grid)


class Smoothing(FedAvg):
    """Has its own aggregation, with state."""

    last = None

    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        new = numpy(arrays)
        self.last = {name: (array + self.last[name]) / 2 for name, array in new.items()} if self.last else new
        return apps.record(self.last), metrics


class Adapting(FedAvg):
    """Learns from the clients' evaluation."""

    rate = 0.3

    def configure_train(self, server_round, arrays, config, grid):
        return super().configure_train(server_round, arrays, ConfigRecord({"lr": self.rate}), grid)

    def aggregate_evaluate(self, server_round, replies):
        metrics = super().aggregate_evaluate(server_round, replies)
        self.rate = 1 / (2 + metrics["who"] + metrics["size"] / 10)
        return metrics


class OwnLoop(FedAvg):
    """Its `start` has other arguments, and changes the config between rounds."""

    def start(self, grid, arrays, num_rounds, train_config):
        for number in range(1, num_rounds + 1):
            train_config["lr"] = 0.5 / number
            replies = grid.send_and_receive(self.configure_train(number, arrays, train_config, grid))
            arrays = self.aggregate_train(number, replies)[0] or arrays
        return flower.Result(arrays=arrays)


ROWS = {"num-examples": lambda client: 5}
CASES = {
    "a large loss": {"train": with_metrics(**ROWS, mse_loss=lambda client: 2e9)},
    "a NaN metric": {"train": with_metrics(**ROWS, val_loss=lambda client: np.nan if client == 3 else 1.0)},
    "no loss": {"train": with_metrics(**ROWS)},
    "a list of metrics": {"train": with_metrics(**ROWS, losses=lambda client: [1.0, 2.0])},
    "fractional weights": {
        "train": with_metrics(weight=lambda client: 1e-4 * (client + 1)),
        "strategy": lambda: FedAvg(weighted_by_key="weight", fraction_evaluate=0),
    },
    "a weight of zero": {"train": with_metrics(**{"num-examples": lambda client: client})},
    "some of the arrays": {"train": lambda client, arrays, *more: pull(client, {"w": arrays["w"]}, *more)},
    "float64": {"arrays": {"w": np.full(3, 1 / 3)}, "tolerance": 1e-12},
    "float16": {"arrays": {"w": np.ones(3, np.float16)}, "tolerance": 2e-3},
    "a scalar and an empty array": {"arrays": START | {"s": np.float32(2), "e": np.zeros((0, 2), np.float32)}},
    "a counter": {"arrays": START | {"n": np.array([2**24 + 1])}, "train": keeping("n")},
    "a mask": {"arrays": START | {"mask": np.array([-np.inf, 0], np.float32)}, "train": keeping("mask")},
    "a round in which all fail": {"train": fails_in_round_2},
    "a mod that reads the config": {"mods": [halves_the_rate]},
    "a config for each node": {"strategy": PerNode},
    "a config that decays": {"strategy": Decaying},
    "its own aggregation": {"strategy": Smoothing},
    "learning from evaluation": {"strategy": Adapting},
    "its own loop": {"strategy": OwnLoop},
    "it waits for every node": {"strategy": lambda: FedAvg(min_available_nodes=5, min_train_nodes=5), "of": FedAvg},
}


@pytest.mark.parametrize("name", CASES)
def test_it_trains_resumes_and_retrains_as_flower_does(name, tmp_path):
    case = {"strategy": FedAvg, "train": pull, "arrays": START, "mods": None, "tolerance": 1e-5} | CASES[name]

    def run(rounds, count=5, out=None):
        strategy = fedunlearn.wrap(case["strategy"](), out) if out else case.get("of", case["strategy"])()
        grid = nodes(case["train"], count, mods=case["mods"], identified=bool(out))
        return trained(strategy, grid, rounds, arrays=case["arrays"])

    for rounds in (3, 5):
        assert_close(run(rounds, out=tmp_path / "run"), run(rounds), case["tolerance"])
    queue(tmp_path / "run", "4", method="retrain")
    assert_close(ours := run(6, out=tmp_path / "run"), run(6, count=4), case["tolerance"])
    assert receipt(tmp_path / "run").guarantee == "exact"
    queue(tmp_path / "run", "3", effort=0.6)
    ours, before, retrained = run(6, out=tmp_path / "run"), ours, run(6, count=3)
    assert np.abs(ours[0] - retrained[0]).max() < 0.2 * np.abs(before[0] - retrained[0]).max()
    fedunlearn.Run(tmp_path / "run").export(tmp_path / "m.safetensors")
    exported = load_file(tmp_path / "m.safetensors")
    assert_close([exported[name] for name in case["arrays"] if name in exported], ours, 0)


@pytest.mark.parametrize(
    ("count", "arguments"),
    [(10, {"fraction_train": 0.1, "min_train_nodes": 8}), (7, {"fraction_train": 0.5}), (2, {"fraction_train": 0.5})],
)
def test_the_strategy_picks_its_own_cohorts_and_a_retrain_keeps_them(count, arguments, tmp_path):
    stock, wrapped, again = [], [], []
    start(FedAvg(**arguments), nodes(count=count, seen=stock))
    start(fedunlearn.wrap(FedAvg(**arguments), tmp_path), nodes(count=count, seen=wrapped))
    assert wrapped == stock
    queue(tmp_path, str(target := stock[0][0]), method="retrain")
    start(fedunlearn.wrap(FedAvg(**arguments), tmp_path), nodes(count=count, seen=again))
    assert set(map(repr, again)) == {repr(call) for call in stock if call[0] != target}


def test_a_rerun_gives_each_node_its_own_records_though_node_ids_have_changed(tmp_path):
    first, again = [], []
    start(fedunlearn.wrap(PerNode(), tmp_path), nodes(seen=first))
    queue(tmp_path, "4", effort=0.6)
    (grid := nodes(seen=again)).names = list("vwxyz")
    start(fedunlearn.wrap(PerNode(), tmp_path), grid)
    assert again and all(call in first for call in again)


def test_an_overridden_start_runs_and_what_it_sets_can_be_read(tmp_path):
    class Own(FedAvg):
        def start(self, *arguments, **named):
            self.started = True
            return super().start(*arguments, **named)

        def aggregate_evaluate(self, server_round, replies):
            self.best = server_round
            return super().aggregate_evaluate(server_round, replies)

    strategy, evaluate = fedunlearn.wrap(own := Own(), tmp_path), lambda number, arrays: MetricRecord({"n": number})
    strategy.fraction_evaluate = 0.9
    ours, theirs = (start(s, nodes(), evaluate_fn=evaluate, timeout=None) for s in (strategy, Own(1.0, 0.9)))
    assert (strategy.started, strategy.best, own.best, isinstance(strategy, flower.Strategy)) == (True, 4, 4, True)
    for kind in ("train_metrics_clientapp", "evaluate_metrics_clientapp", "evaluate_metrics_serverapp"):
        assert getattr(ours, kind) == getattr(theirs, kind)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"config": {"lr": 0.01}}, r"another config: lr \(0.3 to 0.01\)"),
        ({"config": {"lr": 0.01}, "rounds": 6}, "another config"),
        ({"arrays": {name: array + 1 for name, array in START.items()}}, "other initial weights"),
        ({"arrays": {"w": np.ones(2, np.float32)}}, "another model"),
        ({"strategy": flower.FedAvgM(server_momentum=0.1)}, r"server_momentum \(0.5 to 0.1\)"),
        ({"strategy": flower.FedMedian()}, r"strategy \(FedAvgM to FedMedian\)"),
    ],
)
def test_another_experiment_in_the_same_folder_is_refused(change, message, tmp_path):
    start(fedunlearn.wrap(flower.FedAvgM(server_momentum=0.5), tmp_path), nodes())
    before, change = fedunlearn.Run(tmp_path).model_sha256, dict(change)
    with pytest.raises(fedunlearn.Refused, match=message):
        start(fedunlearn.wrap(change.pop("strategy", flower.FedAvgM(server_momentum=0.5)), tmp_path), nodes(), **change)
    assert fedunlearn.Run(tmp_path).model_sha256 == before and not fedunlearn.Run(tmp_path).folder.is_locked()


def test_a_step_of_the_loop_that_no_erasure_could_repeat_is_refused(tmp_path):
    class Shrinking(OwnLoop):
        def start(self, grid, arrays, num_rounds, train_config):
            for number in range(1, num_rounds + 1):
                replies = grid.send_and_receive(self.configure_train(number, arrays, train_config, grid))
                arrays = apps.record({n: a / 2 for n, a in numpy(self.aggregate_train(number, replies)[0]).items()})

    with pytest.raises(fedunlearn.Refused, match="changed the model between rounds 1 and 2"):
        start(fedunlearn.wrap(Shrinking(), tmp_path), nodes())


def test_what_cannot_work_is_refused_at_the_start_with_the_nearest_thing_that_can(tmp_path):
    from flwr.client.mod import secaggplus_mod

    for trees in (flower.FedXgbBagging(), older.FedXgbCyclic()):
        with pytest.raises(fedunlearn.Refused, match=r"builds trees.*Train again without the client"):
            fedunlearn.wrap(trees, tmp_path)
    with pytest.raises(fedunlearn.Refused, match=r"secure aggregation hides.*LocalDpMod"):
        trained(fedunlearn.wrap(older.FedAvg(), tmp_path), apps.older_nodes(mods=[secaggplus_mod]))
    with pytest.raises(fedunlearn.Refused, match=r"fedunlearn\.identify"):
        start(fedunlearn.wrap(FedAvg(), tmp_path), nodes(identified=False))
    with pytest.raises(fedunlearn.Refused, match="not a Flower strategy"):
        fedunlearn.wrap(object(), tmp_path)
    assert not list(tmp_path.iterdir())


def test_an_older_app_may_take_its_first_weights_from_a_client_and_configure_each(tmp_path):
    class PerClient(older.FedAvg):
        def configure_fit(self, server_round, parameters, client_manager):
            chosen = super().configure_fit(server_round, parameters, client_manager)
            rate = {node_id(name): 0.1 * (place + 1) for place, name in enumerate("abcde")}
            return [(proxy, FitIns(parameters, {"lr": rate[proxy.node_id]})) for proxy, _ in chosen]

    def run(count, out=None):
        grid = apps.older_nodes(count=count, identified=bool(out))
        return trained(fedunlearn.wrap(PerClient(), out) if out else PerClient(), grid)

    assert_close(run(5, tmp_path), run(5))
    queue(tmp_path, "4", method="retrain")
    assert_close(run(5, tmp_path), run(4))
