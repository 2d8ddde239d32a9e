"""Requests to a wrapped app: for rows, while it trains, after it, and without it."""

import shutil
import threading
from functools import partial

import numpy as np
import pytest
from flwr.app import Context, RecordDict
from flwr.server import strategy as older
from flwr.serverapp import ServerApp
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy import FedAvg

import fedunlearn
from fedunlearn.storage.forget_request import ForgetRequest
from tests.stored.archives import extract
from tests.strategies.wrapped import apps
from tests.strategies.wrapped.apps import assert_close, nodes, numpy, pull, queue, receipt, start, trained
from tests.strategies.wrapped.test_training import Smoothing


def on_rows(without=()):
    def train(client, arrays, config, context):
        ids = [f"P{client}-{row}" for row in range(6)]
        goals = np.array([hash((client, row)) % 17 for row in range(6)])
        goals = goals[[row for row in fedunlearn.kept_rows(ids) if ids[row] not in without]]
        new = {name: array + 0.3 * (float(goals.max()) - array) for name, array in arrays.items()}
        return new, {"num-examples": len(goals)}

    return train


@pytest.mark.parametrize("method", ["retrain", "lmcleaner"])
@pytest.mark.parametrize("rows", [2, 6])
def test_rows_are_forgotten_through_one_hook_and_stay_out(method, rows, tmp_path):
    ids = [f"P4-{row}" for row in range(rows)]
    start(fedunlearn.wrap(FedAvg(), tmp_path), nodes(on_rows()), 6)
    queue(tmp_path, "4", samples=ids, method=method)
    ours = trained(fedunlearn.wrap(FedAvg(), tmp_path), nodes(on_rows()), 8)
    assert_close(ours, trained(FedAvg(), nodes(on_rows(ids)), 8), 1e-4)
    assert receipt(tmp_path).state == "done"


def test_rows_that_the_client_lacks_void_the_request_and_a_client_that_drops_the_hook_is_not_used(tmp_path):
    before = trained(fedunlearn.wrap(FedAvg(), tmp_path), nodes(on_rows()))
    queue(tmp_path, "4", samples=["P4-1", "P3-1"])
    assert_close(trained(fedunlearn.wrap(FedAvg(), tmp_path), nodes(on_rows())), before, 0)
    assert receipt(tmp_path).outcome == "void" and 'no row "record:' in receipt(tmp_path).error
    queue(tmp_path, "4", samples=["P4-1"])
    start(fedunlearn.wrap(FedAvg(), tmp_path), nodes(on_rows()))
    start(fedunlearn.wrap(FedAvg(), tmp_path), nodes(), 5)
    (dropped,) = fedunlearn.Run(tmp_path).status().dropped_replies
    assert (dropped.round, dropped.client) == (5, "4") and "kept_rows" in dropped.reason


def test_what_needs_the_apps_model_or_its_rows_is_refused(tmp_path):
    start(fedunlearn.wrap(FedAvg(), tmp_path), nodes())
    run = fedunlearn.Run(tmp_path)
    for wanted in ({"client": "4", "samples": [1]}, {"client": "4", "method": "fedup"}, {"label": 1}):
        with pytest.raises(fedunlearn.Refused, match="wrapped app"):
            run.forget(**wanted)
    with pytest.raises(fedunlearn.Refused, match="wrapped app"):
        run.model()
    assert not run.status().requests and run.status().strategy == "fedavg"


def test_a_request_in_the_middle_of_a_round_is_served_and_the_app_hears_of_it(tmp_path):
    heard = []

    def train(client, arrays, config, context):
        if (config["server-round"], client) == (3, 0) and not fedunlearn.Run(tmp_path).status().requests:
            fedunlearn.Run(tmp_path).submit(ForgetRequest(clients=["4"], method="retrain"))
        return pull(client, arrays, config)

    def strategy():
        return flower.FedAvgM(server_momentum=0.5)

    wrapped = fedunlearn.wrap(strategy(), tmp_path, on_erasure=lambda arrays, done: heard.append((arrays, done)))
    assert_close(trained(wrapped, nodes(train), 6), trained(strategy(), nodes(count=4), 6))
    ((arrays, done),) = heard
    assert_close(list(numpy(arrays).values()), trained(strategy(), nodes(count=4), done.round))
    assert done == receipt(tmp_path)


def test_when_serving_start_returns_and_the_server_app_stays_until_it_is_stopped(tmp_path, wait_for):
    app, saved, results = ServerApp(), [], []
    strategy = fedunlearn.wrap(FedAvg(), tmp_path, {"serve": "127.0.0.1:0"}, lambda arrays, done: saved.append(arrays))
    app.main()(lambda grid, context: results.append(start(strategy, grid)))
    (thread := threading.Thread(target=app, args=(nodes(), Context(1, 1, {}, RecordDict(), {"lr": 0.3})))).start()
    try:
        wait_for(lambda: results)
        assert fedunlearn.Run(tmp_path).forget("4", method="retrain").guarantee == "exact"
        wait_for(lambda: saved)
        assert thread.is_alive()
    finally:
        strategy.stop_serving()
        thread.join()
    for arrays in (results[0].arrays, *saved):
        assert_close(list(numpy(arrays).values()), trained(FedAvg(), nodes(count=4)))
    assert not fedunlearn.Run(tmp_path).folder.is_locked()


@pytest.mark.parametrize(
    "strategy",
    [
        FedAvg,
        partial(flower.FedYogi, eta=0.05),
        partial(flower.FedTrimmedAvg, beta=0.3),
        partial(older.FedAvgM, server_momentum=0.5, initial_parameters=apps.parameters()),
    ],
)
def test_flowers_own_strategies_are_corrected_from_the_log_without_the_app_as_within_it(strategy, tmp_path):
    def run(out):
        grid = nodes() if hasattr(strategy(), "start") else apps.older_nodes()
        return trained(fedunlearn.wrap(strategy(), tmp_path / out, on_erasure=lambda *_: heard.append(out)), grid, 8)

    heard = []
    before = run("without")
    shutil.copytree(tmp_path / "without", tmp_path / "within")
    queue(tmp_path / "within", "4", replay=0)
    assert fedunlearn.Run(tmp_path / "without").forget("4", replay=0).guarantee == "approximate"
    assert_close(after := run("without"), run("within"))
    assert not np.allclose(after[0], before[0]) and heard == ["without", "within"]


@pytest.mark.parametrize(("strategy", "wanted"), [(Smoothing, {"replay": 0}), (FedAvg, {"method": "retrain"})])
def test_a_request_that_needs_the_apps_strategy_or_clients_waits_for_its_next_start(strategy, wanted, tmp_path):
    start(fedunlearn.wrap(strategy(), tmp_path), nodes())
    with pytest.raises(fedunlearn.FedUnlearnError, match=r"is waiting.*--app"):
        fedunlearn.Run(tmp_path).forget("4", **wanted)
    start(fedunlearn.wrap(strategy(), tmp_path), nodes())
    assert receipt(tmp_path).state == "done"


@pytest.mark.parametrize("settings", [{"log.precision": "int8"}, {"log.precision": "none"}, {"log.window": 2}], ids=str)
def test_a_smaller_log_still_retrains_exactly(settings, tmp_path):
    def run():
        return trained(fedunlearn.wrap(Smoothing(), tmp_path, settings), nodes(), 5)

    assert_close(run(), trained(Smoothing(), nodes(), 5))
    queue(tmp_path, "4", method="retrain")
    assert_close(run(), trained(Smoothing(), nodes(count=4), 5))
    assert receipt(tmp_path).guarantee == "exact"


def test_nothing_that_an_erased_client_sent_stays_on_disk(tmp_path):
    def train(client, *more):
        arrays, metrics = pull(client, *more)
        return arrays, metrics | {"secret": 7654321000 + client}

    def secrets():
        stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
        return [client for client in range(5) if str(7654321000 + client).encode() in stored]

    start(fedunlearn.wrap(FedAvg(), tmp_path), nodes(train), 12, arrays=apps.START)
    assert secrets() == [0, 1, 2, 3, 4]
    queue(tmp_path, "4", effort=0.5)
    start(fedunlearn.wrap(FedAvg(), tmp_path), nodes(train), 12)
    assert secrets() == [0, 1, 2, 3]


def test_a_run_of_format_1_opens_forgets_and_goes_on(tmp_path):
    """It has six rounds of `pull` at five clients under FedAvgM, with updates in 8 bits."""

    def run(rounds, count=None):
        strategy = flower.FedAvgM(server_momentum=0.5)
        return trained(strategy if count else fedunlearn.wrap(strategy, tmp_path), nodes(count=count or 5), rounds)

    extract("wrapped-1/fedavgm.tar.xz", tmp_path)
    assert fedunlearn.Run(tmp_path).verify().ok
    assert_close(run(8), run(8, count=5), 5e-3)
    queue(tmp_path, "4", effort=0.5)
    assert_close(run(8), run(8, count=4), 0.05)
    queue(tmp_path, "3", method="retrain")
    assert_close(run(9), run(9, count=3))
    assert receipt(tmp_path).guarantee == "exact" and fedunlearn.Run(tmp_path).verify().ok
