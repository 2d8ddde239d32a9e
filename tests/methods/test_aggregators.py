import pytest
import torch

import fedunlearn
from fedunlearn.storage.rounds import RoundLog

RULES = ["fedavgm", "fedadam", "fedprox", "fedmedian", "fedtrimmedavg"]


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_resumes_retrains_exactly_and_keeps_variances_positive(train, rule):
    settings = {"strategy": rule, "model__name": "tests.models:Awkward", "data__clients": 8, "fraction": 0.4, "seed": 1}
    run = train(out=train(**settings, rounds=3).path, **settings)
    assert run.model_sha256 == train(**settings).model_sha256 != train(**settings | {"strategy": "fedavg"}).model_sha256
    run.forget("1", replay=0)
    assert run.model().norm.running_var.min() > 1e-6
    assert run.forget("2", method="retrain").model_after == train(**settings, exclude="1,2").model_sha256


def test_fedprox_keeps_clients_nearer_the_global_model(train):
    free, held = (RoundLog(train(strategy="fedprox", server__mu=mu, rounds=1).folder) for mu in (0, 5))
    assert held.updates(1).whole([0]).norm() < 0.6 * free.updates(1).whole([0]).norm()


def test_a_users_own_training_function_gets_the_same_batches(train):
    own = train(local__train="tests.models:plain_sgd", local__epochs=2)
    torch.testing.assert_close(own.model().state_dict(), train(local__epochs=2).model().state_dict())
    assert own.forget("1").state == "done"


def test_a_users_own_loss_is_what_trains(train, run):
    own = train(local__loss="tests.models:squared_error")
    assert RoundLog(own.folder).cohort(1)["0"].loss < 1.2 < RoundLog(run.folder).cohort(1)["0"].loss
    assert own.status().accuracy > 0.5


@pytest.mark.parametrize("key", ["local__loss", "local__train"])
def test_a_function_that_is_not_there_is_refused_before_training(train, key, tmp_path):
    with pytest.raises(fedunlearn.Refused, match=r'cannot load "tests\.models:nothing"'):
        train(**{key: "tests.models:nothing"})
    assert not list(tmp_path.iterdir())
