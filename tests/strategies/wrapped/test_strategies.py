"""Every strategy that Flower has, in both APIs, against itself unwrapped."""

from functools import partial

import pytest
from flwr.server import strategy as older
from flwr.serverapp import strategy as current

import fedunlearn
from tests.strategies.wrapped import apps
from tests.strategies.wrapped.apps import assert_close, queue, receipt, trained

ADAPTIVE = {"eta": 0.02, "tau": 1e-2}
SHARED = {
    "FedAvg": {},
    "FedMedian": {},
    "FedProx": {"proximal_mu": 0.1},
    "FedTrimmedAvg": {"beta": 0.15},
    "FedAvgM": {"server_learning_rate": 0.8, "server_momentum": 0.5},
    "FedAdagrad": {"eta": 0.1, "tau": 1e-2},
    "FedAdam": ADAPTIVE | {"beta_1": 0.6, "beta_2": 0.9},
    "FedYogi": ADAPTIVE | {"beta_1": 0.6, "beta_2": 0.9},
}
CURRENT = SHARED | {
    "Krum": {"num_malicious_nodes": 1},
    "MultiKrum": {"num_malicious_nodes": 1, "num_nodes_to_select": 4},
    "Bulyan": {"num_malicious_nodes": 1},
    "QFedAvg": {"client_learning_rate": 0.3, "q": 0.2},
}
OLDER = SHARED | {
    "FedOpt": {"eta": 0.5},
    "FaultTolerantFedAvg": {"min_completion_rate_fit": 0.4},
    "Krum": {"num_malicious_clients": 1, "num_clients_to_keep": 4},
    "Bulyan": {"num_malicious_clients": 1, "to_keep": 0},
    "QFedAvg": {"q_param": 0.3, "qffl_learning_rate": 0.3, "evaluate_fn": lambda *_: (1.0, {})},
}
EVERY = [(current, name) for name in CURRENT] + [(older, name) for name in OLDER]


@pytest.fixture(params=EVERY, ids=lambda case: f"{case[0].__name__} {case[1]}")
def app(request):
    """Give `run(out, train, count, ...)`, which wraps the strategy unless `out` is None."""
    api, name = request.param

    def run(out, train=apps.pull, count=8, rounds=4, arrays=apps.START, fraction=1.0):
        if api is current:
            strategy = getattr(api, name)(fraction_train=fraction, fraction_evaluate=0.0, **CURRENT[name])
        else:
            start = {"initial_parameters": apps.parameters(arrays), "fraction_evaluate": 0.0}
            strategy = getattr(api, name)(fraction_fit=fraction, **start, **OLDER[name])
        grid = (apps.nodes if api is current else apps.older_nodes)(train, count, identified=bool(out))
        return trained(fedunlearn.wrap(strategy, out) if out else strategy, grid, rounds, arrays=arrays)

    return run


def test_the_lists_have_every_strategy_that_averages_arrays_without_noise():
    others = ("DifferentialPrivacy", "DPFedAvg", "FedXgb", "Result", "Strategy", "FedAvgAndroid")
    for api, tested in ((current, CURRENT), (older, OLDER)):
        assert {name for name in api.__all__ if not name.startswith(others)} == set(tested)


def test_wrapped_it_trains_as_it_does_unwrapped(app, tmp_path):
    assert_close(app(tmp_path, fraction=0.9), app(None, fraction=0.9))


def test_it_goes_on_from_its_log_as_if_it_had_not_stopped(app, tmp_path):
    app(tmp_path, rounds=2)
    assert_close(app(tmp_path), app(None))


def test_retraining_gives_the_app_without_the_client_and_training_goes_on_from_there(app, tmp_path):
    app(tmp_path, rounds=3)
    queue(tmp_path, "7", method="retrain")
    assert_close(app(tmp_path, rounds=5), app(None, count=7, rounds=5))
    assert (receipt(tmp_path).guarantee, receipt(tmp_path).qualifications) == ("exact", ())
    assert fedunlearn.Run(tmp_path).verify().ok


def test_the_default_erasure_leaves_no_more_of_a_backdoor_than_retraining(app, tmp_path):
    run = partial(app, train=apps.learn_digits, rounds=20, arrays=apps.first_weights(0))
    run(tmp_path)
    queue(tmp_path, "7")
    (accuracy, backdoor), retrained = map(apps.accuracy_and_backdoor, (run(tmp_path), run(None, count=7)))
    assert backdoor <= retrained[1] + 0.02 and accuracy >= retrained[0] - 0.015
    assert receipt(tmp_path).method == "lmcleaner" and receipt(tmp_path).client_work < 0.25


def test_that_backdoor_takes_hold():
    arrays = trained(current.FedAvg(), apps.nodes(apps.learn_digits, 8), 20, arrays=apps.first_weights(0))
    assert apps.accuracy_and_backdoor(arrays)[1] > 0.9
