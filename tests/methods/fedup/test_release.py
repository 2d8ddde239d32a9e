import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import kstest, norm

import fedunlearn
from fedunlearn.clients.budget import PrivacyBudget
from fedunlearn.methods.fedup import mixture, release
from fedunlearn.methods.noise import GaussianMechanism

ROW = st.tuples(st.lists(st.floats(width=32), min_size=3, max_size=3), st.integers(0, 2))


def weighted(rows, centroids=1):
    features, labels = torch.tensor([x for x, _ in rows]), torch.tensor([y for _, y in rows])
    sums = release.summarise(features, labels, classes=3, centroids=centroids)
    return torch.cat([release.WEIGHTS[name] * part.flatten() for name, part in vars(sums).items()])


@settings(max_examples=300)
@given(st.lists(ROW, max_size=4), ROW, ROW, st.integers(1, 3))
def test_changing_one_row_however_extreme_moves_the_release_by_at_most_the_sensitivity(rest, old, new, centroids):
    moved = weighted([*rest, old], centroids) - weighted([*rest, new], centroids)
    assert moved.norm() <= release.sensitivity() * (1 + 1e-9)


def test_the_sensitivity_is_reached_so_no_noise_is_wasted():
    first = weighted([([1.0, 0.0, 0.0], 0)])
    others = [([9 * math.cos(a), 9 * math.sin(a), 0.0], y) for a in np.linspace(0, math.pi, 200) for y in (0, 1)]
    assert max((weighted([row]) - first).norm() for row in others) == pytest.approx(release.sensitivity(), rel=1e-3)


def test_the_noise_is_gaussian_with_the_calibrated_spread():
    zeros = release.Sums(*torch.zeros(4, 50_000, dtype=torch.float64))
    noised = release.privatise(zeros, GaussianMechanism(2.0, np.random.default_rng(0).bytes))
    for name, part in vars(noised).items():
        standard = part * release.WEIGHTS[name] / (2.0 * release.sensitivity())
        assert standard.std().item() == pytest.approx(1, abs=0.015) and kstest(standard, "norm").pvalue > 0.001
    assert not torch.equal(*(release.privatise(zeros, GaussianMechanism(2.0)).sums for _ in range(2)))


@pytest.mark.parametrize("epsilon", [0.1, 1.0, 4.0, 8.0])
def test_the_reported_epsilon_is_no_less_than_the_exact_gaussian_formula_gives(tmp_path, epsilon):
    for releases in (1, 2, 3):
        spend = PrivacyBudget(tmp_path, 99, 99, 1e-5).spend(epsilon, 1e-5)
        mu, total = math.sqrt(releases) / spend.multiplier, spend.total_epsilon
        assert 0.99e-5 < norm.cdf(mu / 2 - total / mu) - math.exp(total) * norm.cdf(-mu / 2 - total / mu) <= 1e-5
        assert releases > 1 or total <= epsilon


def test_spend_survives_a_restart_and_a_release_past_the_cap_is_refused(tmp_path, snapshot):
    assert [PrivacyBudget(tmp_path, 7, 4, 1e-5).spend(4, 1e-5).number for _ in range(2)] == [0, 1]
    files = snapshot(tmp_path)
    with pytest.raises(fedunlearn.Refused, match="past its budget of 7"):
        PrivacyBudget(tmp_path, 7, 4, 1e-5).spend(4, 1e-5)
    assert snapshot(tmp_path) == files


@pytest.mark.parametrize("asked", [(4.1, 1e-5), (1, 1e-3)])
def test_a_server_that_asks_for_weaker_privacy_is_refused(tmp_path, asked):
    with pytest.raises(fedunlearn.Refused, match="allows a release at most"):
        PrivacyBudget(tmp_path, 99, 4, 1e-5).spend(*asked)


CENTRES = 30 * torch.eye(3, 8) - 5


def pool_of(clients, centres):
    draw, rng, pool = torch.Generator().manual_seed(clients), np.random.default_rng(clients), mixture.Pool()
    for _ in range(clients):
        labels = torch.randint(2, (2000,), generator=draw)
        exact = release.summarise(centres[labels] + 2 * torch.randn(2000, 8, generator=draw), labels, 3, 1)
        pool.add(release.privatise(exact, GaussianMechanism(1.0, rng.bytes)), 1.0)
    return pool


def test_the_server_recovers_the_classes_from_noisy_releases_and_sees_which_is_absent():
    found = mixture.estimate(pool_of(4, CENTRES), mixture.Pool(), classes=3)
    features, labels, _ = found.draw(4000, torch.Generator().manual_seed(0))
    assert found.absent == [2] and found.trust > 0.99 and set(labels.tolist()) == {0, 1}
    assert (features[labels == 0].mean(0) - CENTRES[0]).norm() < 0.1 * CENTRES[0].norm()
    assert features[labels == 0, 3:].std() == pytest.approx(2, rel=0.25)


def test_only_suppressed_rows_that_stand_off_from_their_class_are_pushed_away():
    found = mixture.estimate(pool_of(4, CENTRES), pool_of(1, CENTRES[[0, 2]]), classes=3)
    _, labels, pushed = found.draw(1000, torch.Generator().manual_seed(0))
    assert set(labels[pushed].tolist()) == {1}
