"""A receipt says only what has been found to hold of the app."""

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.client import Client
from flwr.clientapp import ClientApp, mod
from flwr.common import Code, FitRes, Status
from flwr.server import Server, ServerConfig, SimpleClientManager
from flwr.server import strategy as older
from flwr.server.compat import start_grid
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy import FedAvg

import fedunlearn
from tests.nodes import Nodes
from tests.strategies.wrapped import apps
from tests.strategies.wrapped.apps import assert_close, nodes, numpy, pull, queue, receipt, start, trained


def remembering(client, arrays, config, context):
    """Keep a personal copy of the weights in `Context.state`."""
    own = numpy(context.state["own"]) if "own" in context.state else dict(enumerate(arrays.values()))
    mixed = {name: (array + mine) / 2 for (name, array), mine in zip(arrays.items(), own.values(), strict=True)}
    new, metrics = pull(client, mixed, config)
    context.state["own"] = apps.record({str(name): array for name, array in new.items()})
    return new, metrics


@pytest.mark.parametrize("api", ["current", "older"])
def test_clients_that_keep_state_start_a_retrain_without_it_and_then_go_on_from_the_new(api, tmp_path):
    def strategy():
        return FedAvg() if api == "current" else older.FedAvg()

    make = nodes if api == "current" else apps.older_nodes
    trained(fedunlearn.wrap(strategy(), tmp_path), grid := make(remembering), 3)
    with pytest.raises(fedunlearn.Refused, match="clients keep state"):
        queue(tmp_path, "4", method="lmcleaner")
    queue(tmp_path, "4")
    assert_close(trained(fedunlearn.wrap(strategy(), tmp_path), grid, 5), trained(strategy(), make(remembering, 4), 5))
    assert (receipt(tmp_path).method, receipt(tmp_path).guarantee) == ("retrain", "exact")
    assert [len(state.array_records) for state in grid.states.values()] == [1, 1, 1, 1, 0]


def test_undoing_a_retrain_brings_back_the_clients_state_too(tmp_path):
    start(fedunlearn.wrap(FedAvg(), tmp_path), grid := nodes(remembering), 3)
    queue(tmp_path, "4", hold=True)
    start(fedunlearn.wrap(FedAvg(), tmp_path), grid, 3)
    fedunlearn.Run(tmp_path).restore(receipt(tmp_path).id)
    assert_close(trained(fedunlearn.wrap(FedAvg(), tmp_path), grid, 5), trained(FedAvg(), nodes(remembering), 5))


def retrained(tmp_path, train, strategy=FedAvg, between=list):
    start(fedunlearn.wrap(strategy(), tmp_path), nodes(train))
    between()
    queue(tmp_path, "4", method="retrain")
    start(fedunlearn.wrap(strategy(), tmp_path), nodes(train))
    return receipt(tmp_path).guarantee, " ".join(receipt(tmp_path).qualifications)


def jitter(arrays, draw):
    return {name: (array + 0.01 * draw(array.shape)).astype(array.dtype) for name, array in arrays.items()}


@pytest.mark.parametrize("random_too", [False, True])
@pytest.mark.parametrize("new_process", [False, True])
def test_state_that_is_kept_anywhere_else_is_found_and_costs_the_word_exact(random_too, new_process, tmp_path):
    kept = {}

    def train(client, arrays, config, context):
        new, metrics = pull(client, kept.get(client, arrays) if client == 2 else arrays, config)
        kept[client] = new
        return jitter(new, lambda shape: np.random.normal(size=shape)) if random_too else new, metrics

    guarantee, limits = retrained(tmp_path, train, between=kept.clear if new_process else list)
    assert guarantee == "approximate" and 'other replies from client "2" when it was run again' in limits


def test_unseeded_randomness_is_told_from_state_and_named(tmp_path):
    def train(client, arrays, config, context):
        new, metrics = pull(client, arrays, config)
        return jitter(new, lambda shape: np.random.normal(size=shape)) if client == 1 else new, metrics

    guarantee, limits = retrained(tmp_path, train)
    assert guarantee == "exact" and limits.startswith('Training at client "1" draws random numbers')


def test_a_loop_that_asks_its_clients_for_more_is_not_signed_exact(tmp_path):
    class Asking(FedAvg):
        def start(self, grid, *arguments, **named):
            grid.send_and_receive([Message(RecordDict({"c": ConfigRecord()}), n, "query") for n in grid.get_node_ids()])
            return super().start(grid, *arguments, **named)

    guarantee, limits = retrained(tmp_path, pull, Asking)
    assert guarantee == "approximate" and "messages of its own" in limits


def test_replies_that_are_not_weights_are_erased_by_retraining(tmp_path):
    class Stepping(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            self.now = numpy(arrays)
            return super().configure_train(server_round, arrays, config, grid)

        def aggregate_train(self, server_round, replies):
            steps, metrics = super().aggregate_train(server_round, replies)
            return apps.record({name: self.now[name] + step for name, step in numpy(steps).items()}), metrics

    def train(client, arrays, config, context):
        new, metrics = pull(client, arrays, {"lr": 0.05})
        return {name: new[name] - arrays[name] for name in arrays}, metrics

    start(fedunlearn.wrap(Stepping(), tmp_path), nodes(train))
    queue(tmp_path, "4")
    assert_close(trained(fedunlearn.wrap(Stepping(), tmp_path), nodes(train)), trained(Stepping(), nodes(train, 4)))
    assert receipt(tmp_path).method == "retrain"


@pytest.mark.parametrize(("scale", "method"), [(0, "lmcleaner"), (0.01, "retrain")])
def test_a_strategy_that_draws_random_numbers_adds_noise_only_if_they_reach_the_model(scale, method, tmp_path):
    class Drawing(FedAvg):
        def aggregate_train(self, server_round, replies):
            arrays, metrics = super().aggregate_train(server_round, replies)
            noise = scale * (server_round > 2) * torch.randn(()).item()
            return apps.record({name: array + noise for name, array in numpy(arrays).items()}), metrics

    start(fedunlearn.wrap(Drawing(), tmp_path), nodes(), 3)
    queue(tmp_path, "4")
    start(fedunlearn.wrap(Drawing(), tmp_path), nodes(), 3)
    assert (receipt(tmp_path).method, "privacy" in receipt(tmp_path).details) == (method, bool(scale))


WRAPPERS = {
    "DifferentialPrivacyServerSideFixedClipping": ({"clipping_norm": 1.0}, None),
    "DifferentialPrivacyServerSideAdaptiveClipping": ({"clipped_count_stddev": 1.0}, None),
    "DifferentialPrivacyClientSideFixedClipping": ({"clipping_norm": 1.0}, "fixedclipping_mod"),
    "DifferentialPrivacyClientSideAdaptiveClipping": ({"clipped_count_stddev": 1.0}, "adaptiveclipping_mod"),
}


@pytest.fixture
def draws(monkeypatch):
    """Record the first standard normal value of each array of noise that NumPy's global generator gives."""
    normal, drawn = np.random.normal, []

    def recording(loc, scale, size=None):
        noise = normal(loc, scale, size)
        drawn.extend([round(float(noise.flat[0] / scale), 9)] if size and scale else [])
        return noise

    monkeypatch.setattr(np.random, "normal", recording)
    return drawn


@pytest.mark.parametrize("api", [flower, older], ids=["current", "older"])
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_privacy_wrapper_trains_as_it_did_and_a_rerun_draws_fresh_noise_and_counts_it(api, name, draws, tmp_path):
    from flwr.client import mod as older_mod

    def run(out=None, rounds=3):
        arguments, own = WRAPPERS[name]
        strategy = getattr(api, name)(api.FedAvg(), noise_multiplier=0.5, num_sampled_clients=5, **arguments)
        make, mods = (nodes, mod) if api is flower else (apps.older_nodes, older_mod)
        np.random.seed(1)  # so an app's next start would draw the same noise again
        grid = make(mods=[getattr(mods, own)] if own else None, identified=bool(out))
        return trained(fedunlearn.wrap(strategy, out) if out else strategy, grid, rounds)

    stock = run()
    draws.clear()
    assert_close(run(tmp_path), stock)
    first = list(draws)
    queue(tmp_path, "4")
    run(tmp_path, rounds=4)
    assert len(draws) >= 2 * len(first) > 0 and len(set(draws)) == len(draws)
    done = receipt(tmp_path)
    cost = done.details["privacy"]
    assert (done.method, cost["extra_rounds"], cost["total_rounds"]) == ("retrain", 3, 6)
    assert 0 < cost["extra_epsilon"] < cost["total_epsilon"] and "fresh noise" in done.qualifications[-1]


def test_a_clients_own_noise_is_fresh_in_a_rerun_and_counted(draws, tmp_path):
    def run():
        np.random.seed(1)
        start(fedunlearn.wrap(FedAvg(), tmp_path), nodes(mods=[mod.LocalDpMod(1.0, 0.01, 1.0, 1e-5)]), 3)

    run()
    queue(tmp_path, "4")
    run()
    seeded_checks = 4 * 2  # each client repeats one seed, at the same weights, for each of its two arrays
    assert len(draws) - len(set(draws)) == seeded_checks
    assert receipt(tmp_path).method == "retrain" and receipt(tmp_path).details["privacy"]["extra_rounds"] > 3


def test_noise_that_a_client_seeds_is_never_used_at_other_weights(tmp_path):
    def train(client, arrays, config, context):
        np.random.seed(client)
        return pull(client, arrays, config)

    def run():
        start(fedunlearn.wrap(FedAvg(), tmp_path), nodes(train, mods=[mod.LocalDpMod(1.0, 0.01, 1.0, 1e-5)]), 3)

    run()
    queue(tmp_path, "4")
    run()
    assert receipt(tmp_path).state == "failed" and "is seeded by the app" in receipt(tmp_path).error


def test_weights_in_a_format_of_the_apps_own_are_kept_as_bytes_and_erased_by_retraining(tmp_path):
    class Phone(Client):
        def __init__(self, context):
            self.number = context.node_config["partition-id"]

        def fit(self, ins):
            arrays, _ = pull(self.number, dict(enumerate(android.parameters_to_ndarrays(ins.parameters))), {})
            return FitRes(Status(Code.OK, ""), android.ndarrays_to_parameters(list(arrays.values())), 1, {})

    def run(count, wrap=lambda strategy, out: strategy):
        first = android.ndarrays_to_parameters([np.ones(5, np.float32)])
        server = Server(client_manager=SimpleClientManager())
        server.set_strategy(wrap(older.FedAvgAndroid(fraction_evaluate=0, initial_parameters=first), tmp_path))
        grid = Nodes(fedunlearn.identify(ClientApp(lambda context: Phone(context))), "abcde"[:count])
        start_grid(grid=grid, server=server, config=ServerConfig(3))
        return server.parameters

    android = older.FedAvgAndroid()
    assert run(5, fedunlearn.wrap) == run(5)
    queue(tmp_path, "4")
    assert run(5, fedunlearn.wrap) == run(4) and receipt(tmp_path).method == "retrain"
