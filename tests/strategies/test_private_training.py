import json
import shutil

import numpy as np
import pytest
import torch
from torch import nn

import fedunlearn
from fedunlearn.clients.budget import PrivacyBudget
from fedunlearn.core.tensors import flatten
from fedunlearn.methods.dp_sgd import PrivateStep
from fedunlearn.methods.noise import GaussianMechanism
from fedunlearn.methods.privacy import Steps, importing_opacus
from fedunlearn.storage.folder import site_folder
from fedunlearn.storage.rounds import RoundLog

with importing_opacus():
    import opacus

# Each client has 20 rows, and so two steps a round at a rate of a half.
PRIVATE = {"rounds": 3, "data.clients": 4, "data.limit": 100, "data.partition": "iid", "local.batch-size": 10}
PRIVATE |= {"model.name": "tests.models:linear", "privacy.noise": 2.0, "workers": 1, "log.precision": "float32"}
OWN_NOISE = """
import opacus, torch

def train(model, batches, local):
    optimizer = torch.optim.SGD(model.parameters(), lr=local.lr)
    opacus.optimizers.DPOptimizer(optimizer, noise_multiplier=1.0, max_grad_norm=1.0, expected_batch_size=10)
    return 0.0
"""


def epsilon(rounds, *releases):
    accountant = opacus.accountants.RDPAccountant()
    accountant.history = [(2.0, 0.5, 2 * rounds), *((multiplier, 1.0, 1) for multiplier in releases)]
    return pytest.approx(accountant.get_epsilon(1e-5), abs=1e-3)


def spent(run):
    return run.status().details["epsilon_spent"]


def use_up(run, client, rounds):
    PrivacyBudget(site_folder(run.path, client), 99, 99, 1e-5).spend_on_round(Steps(2.0, 0.5, 2 * rounds))


@pytest.fixture(scope="module")
def _private(tmp_path_factory):
    return fedunlearn.train(out=tmp_path_factory.mktemp("private"), settings=PRIVATE).path


@pytest.fixture
def private(_private, tmp_path):
    return fedunlearn.Run(shutil.copytree(_private, tmp_path / "private"))


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_a_steps_clipped_sum_is_that_of_opacus():
    model, x, y = nn.Linear(5, 3), torch.randn(8, 5) * torch.logspace(-1, 1, 8)[:, None], torch.arange(8) % 3
    losses = (nn.functional.cross_entropy(model(x[n, None]), y[n, None]) for n in range(8))
    rows = [flatten(torch.autograd.grad(loss, [*model.parameters()])) for loss in losses]
    ours = PrivateStep(40, 0.25, 1.0, GaussianMechanism(0.0)).gradient([*rows, rows[0] * torch.nan], rows[0])
    plain = torch.optim.SGD(model.parameters(), 0.0)
    theirs = opacus.optimizers.DPOptimizer(plain, noise_multiplier=0.0, max_grad_norm=1.0, expected_batch_size=10)
    nn.functional.cross_entropy(opacus.GradSampleModule(model)(x), y).backward()
    theirs.step()
    assert torch.allclose(ours, flatten(p.grad for p in model.parameters()), atol=1e-5)


def test_rows_are_sampled_one_by_one_and_an_empty_batch_gets_the_whole_noise():
    step = PrivateStep(100, 0.2, 3.0, GaussianMechanism(2.0))
    sizes = torch.tensor([float(len(step.sample())) for _ in range(2000)])
    assert sizes.mean() == pytest.approx(20, abs=0.6) and sizes.var() == pytest.approx(16, abs=3.5)
    assert step.gradient([], torch.zeros(100_000)).std() == pytest.approx(2 * 3 / 20, rel=0.02)


def test_the_noise_is_as_large_as_booked_and_owes_nothing_to_the_seed(private, tmp_path):
    again = fedunlearn.train(out=tmp_path / "again", settings=PRIVATE | {"rounds": 1})
    first, second = (RoundLog(run.folder).updates(1).whole([0, 1, 2, 3]) for run in (private, again))
    assert (first - second).std() == pytest.approx(0.05 * 2.0 / 10 * (2 * 2) ** 0.5, rel=0.1)
    assert {stats.loss for stats in RoundLog(private.folder).cohort(3).values()} == {None}
    assert spent(private) == dict.fromkeys("0123", epsilon(3))


def test_a_rerun_is_booked_and_its_receipt_claims_no_equal_bytes(private):
    receipt = private.forget("1", method="retrain")
    assert receipt.guarantee == "exact" and "no other run has this model's bytes" in receipt.qualifications[0]
    assert receipt.details["privacy"] == {"updates": 9, "epsilon": epsilon(6)}
    assert spent(private) == dict.fromkeys("023", epsilon(6)) and private.verify().ok


def test_retraining_under_a_new_schema_is_counted_too(client_files, train):
    folder = client_files("ann", "bob", rows=10)
    np.savez(folder / "cat.npz", x=np.ones((10, 4), np.float32), y=np.array(["rare"] * 10))
    run = train(data__source=folder, privacy__noise=2.0, rounds=2, workers=1)
    assert run.forget("cat", method="retrain").details["privacy"]["updates"] == 4
    assert run.status().classes == ("sick", "well")


def test_probes_are_booked_and_no_figure_comes_from_private_rows(private):
    receipt = private.forget("1", replay=1)
    assert receipt.details["probed"] == 1 and receipt.details["privacy"]["updates"] == 4
    assert sorted(spent(private).values()) == [epsilon(4), epsilon(4), epsilon(5)]
    assert not {"estimated_kl", "loss_ratio"} & receipt.details.keys()


def test_one_budget_covers_training_and_centroids(private):
    assert not any("seed" in limit for limit in private.forget(label=1).qualifications)
    release, steps = json.loads((site_folder(private.path, "0") / "privacy.json").read_text())
    assert steps == [2.0, 0.5, 6] and spent(private)["0"] == epsilon(3, release)


def test_a_client_with_no_budget_left_stays_in_the_history(private):
    use_up(private, "2", 49)
    before = private.model_sha256
    with pytest.raises(fedunlearn.FedUnlearnError, match=r'round 1 lost client "2": 3 more rounds .* budget of 16'):
        private.forget("1", method="retrain")
    assert private.model_sha256 == before and spent(private)["0"] == epsilon(4)
    receipt = private.forget("1", replay=3)
    assert receipt.guarantee == "approximate" and 'budget of client "2"' in " ".join(receipt.qualifications)
    assert all("2" in RoundLog(private.folder).cohort(number) for number in (1, 2, 3))


def test_training_says_who_ran_out_and_goes_on_under_a_larger_budget(private):
    use_up(private, "2", 50)
    (dropped,) = fedunlearn.train(out=private.path, settings={"rounds": 4}).status().dropped_replies
    assert dropped.client == "2" and "past its budget of 16" in dropped.reason
    assert spent(fedunlearn.train(out=private.path, settings={"rounds": 5, "privacy.budget": 30}))["2"] == epsilon(54)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.name": "cnn"}, "BatchNorm"),
        ({"model.name": "tests.models:bare_statistics"}, "running_mean, which no noise covers"),
        ({"local.train": "tests.models:plain_sgd"}, "local.train"),
        ({"strategy": "purge"}, "purge"),
        ({"privacy.noise": "", "privacy.budget": 3}, "private only with privacy.noise"),
    ],
)
def test_what_no_noise_would_cover_is_refused(changes, message, tmp_path):
    with pytest.raises(fedunlearn.Refused, match=message):
        fedunlearn.train(out=tmp_path / "run", settings=PRIVATE | changes)
    assert not (tmp_path / "run").exists()


def test_opacus_in_ones_own_training_is_refused(train, tmp_path):
    (tmp_path / "own_noise.py").write_text(OWN_NOISE)
    with pytest.raises(fedunlearn.FedUnlearnError, match=r"seeded and unbooked\. Set privacy\.noise"):
        train(local__train="own_noise:train", rounds=1, data__limit=100)
