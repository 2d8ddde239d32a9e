import hashlib
import json
from dataclasses import asdict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy, kl_div

from fedunlearn.online import LMCleaner
from fedunlearn.online.response import stabilise

OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, lr=0.1),
    "momentum": lambda p: torch.optim.SGD(p, lr=0.03, momentum=0.9),
    "adamw": lambda p: torch.optim.AdamW(p, lr=3e-3),
}


def fit(model, optimizer, loss, batches, *, without=(), **options):
    cleaner = LMCleaner(model, optimizer, loss, window=len(batches), method="correct", **options)
    for step, batch in enumerate(batches):
        if step not in without:
            cleaner.register_step(batch, batch_id=step)
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
    return cleaner


def quadratic(optimizer="sgd", *, scales=(1.0, 1.5, 2.0), steps=40, without=(), delete=(), **options):
    """Least squares whose Hessian is `diag(scales)` on every batch. It gives the last weights and the audit."""
    torch.manual_seed(0)
    model = nn.Linear(3, 1, bias=False).double()

    def loss(model, y):
        return ((model(torch.eye(3).double())[:, 0] - y).square() * y.new_tensor(scales)).sum() / 2

    cleaner = fit(
        model,
        OPTIMIZERS[optimizer](model.parameters()),
        loss,
        torch.randn(100, 3).double()[:steps],
        without=without,
        **options,
    )
    for batch in delete:
        cleaner.request_delete(batches=[batch])
    audit = cleaner.apply_unlearn()
    return model.weight.detach()[0], audit


@pytest.mark.parametrize("mode", ["ggn", "exact", "diag", "low_rank"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_on_a_quadratic_the_full_correction_equals_retraining(optimizer, mode):
    corrected, audit = quadratic(optimizer, delete=[5], mode=mode)
    torch.testing.assert_close(corrected, quadratic(optimizer, without=[5])[0], rtol=0, atol=1e-12)
    assert (audit.method, audit.mode, audit.gradient_calls, audit.horizon) == ("correct", mode, 0, 34)


def test_several_requests_share_one_product_a_step():
    corrected, audit = quadratic(delete=[5, 9, 20])
    torch.testing.assert_close(corrected, quadratic(without=[5, 9, 20])[0], rtol=0, atol=1e-12)
    assert (audit.steps, audit.curvature_calls) == ((5, 9, 20), 32)


def test_truncation_error_falls_as_gamma_to_the_k_and_stays_within_the_bound():
    options = {"scales": (2.0, 2.0, 2.0), "steps": 90}
    retrained, _ = quadratic(without=[5], **options)
    for horizon in (1, 5, 10, 20):
        corrected, audit = quadratic(delete=[5], horizon=horizon, **options)
        error = (corrected - retrained).norm().item()
        assert (audit.horizon, audit.gamma) == (horizon, pytest.approx(0.8))
        assert error == pytest.approx(0.8**horizon * audit.initial_norm, rel=1e-4)
        assert error < audit.bound == pytest.approx(2 * 0.8**horizon * audit.initial_norm)


@pytest.mark.parametrize(("horizon", "damping"), [(0, 0.0), (7, 0.0), (7, 0.5)])
def test_plain_descent_follows_the_papers_formula(horizon, damping):
    update = quadratic(steps=6)[0] - quadratic(steps=5)[0]
    v = -update * (1 - 0.1 * (torch.tensor([1.0, 1.5, 2.0]).double() + damping)) ** horizon
    corrected, audit = quadratic(delete=[5], horizon=horizon, damping=damping)
    torch.testing.assert_close(corrected, quadratic()[0] + v)
    assert (audit.curvature_calls, audit.damping, audit.damped_steps) == (horizon, damping, 0)


def test_a_tolerance_takes_the_least_horizon_that_meets_it():
    audit = quadratic(delete=[5], tolerance=0.05)[1]
    assert audit.bound <= 0.05 < quadratic(delete=[5], horizon=audit.horizon - 1)[1].bound


def test_it_stops_once_the_nudge_has_decayed():
    assert quadratic(scales=(5.0, 5.0, 5.0), delete=[5])[1].curvature_calls == 14  # 0.5¹⁴ < 1e-4 < 0.5¹³


@pytest.mark.parametrize(("scale", "damping"), [(-0.5, 0.5), (21.0, 0.0)])
def test_a_step_that_would_expand_the_nudge_is_damped_and_recorded(scale, damping):
    audit = quadratic(scales=(scale,) * 3, steps=12, delete=[5], mode="exact")[1]
    assert (audit.damped_steps, audit.damping) == (6, pytest.approx(damping))
    assert audit.norm == pytest.approx(audit.initial_norm) and audit.gamma == pytest.approx(1)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.floats(-50, 50), st.floats(0, 50), st.floats(0.001, 1), st.floats(0, 2))
def test_a_stabilised_step_never_expands(along, across, rate, least):
    damping, share = stabilise(1.0, along, along**2 + across**2, rate, least)
    assert damping >= least and 0 <= share <= 1
    assert (1 - rate * share * (along + damping)) ** 2 + (rate * share * across) ** 2 <= 1 + 1e-9


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_backdoored_batch_is_corrected_100_steps_later(optimizer):
    x, y = map(torch.tensor, load_digits(return_X_y=True))

    def train(seed, without=()):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
        batches = [(x[rows].float() / 16, y[rows]) for rows in torch.randint(len(x), (151, 32))]
        batches[50][0][:, :8], batches[50][1][:] = 1, 0
        loss = lambda model, batch: cross_entropy(model(batch[0]), batch[1])  # noqa: E731
        cleaner = fit(model, OPTIMIZERS[optimizer](model.parameters()), loss, batches, without=without)
        return cleaner, lambda: model(batches[50][0]).log_softmax(1)

    for seed in range(2):
        (cleaner, predict), (_, retrained) = train(seed), train(seed, without=[50])
        gap = kl_div(predict(), retrained(), log_target=True, reduction="batchmean")
        cleaner.request_delete(batches=[50])
        assert cleaner.apply_unlearn().gradient_calls == 0
        assert kl_div(predict(), retrained(), log_target=True, reduction="batchmean") < 0.1 * gap


@pytest.mark.parametrize("storage", ["full", "bfloat16", "int8"])
@pytest.mark.parametrize("optimizer", ["nesterov", "adamw"])
def test_corrections_in_turn_stay_near_retraining_as_training_goes_on(loop, optimizer, storage):
    options, target = {"accumulate": 2, "clip": 0.5}, {"batches": [10, 11], "samples": [40, 41, 42]}
    run = loop(optimizer, method="correct", mode="exact", storage=storage, **options).train(12)
    run.delete(batches=target["batches"])
    run.train(4).delete(samples=target["samples"])
    never = loop(optimizer, plain=True, **options).train(24, **target)
    assert run.train(8).distance(never) < 0.1 * loop(optimizer, plain=True, **options).train(24).distance(never)


def test_running_statistics_lose_the_batch_too(loop):
    def train(without=(), **options):
        run = loop(layer=lambda: nn.BatchNorm1d(12), **options)
        run.x[8 * 9 : 8 * 10] += 10
        return run.train(12, batches=without)

    run, never = train(method="correct"), train([9], plain=True).model[1]
    norm = run.model[1]
    gap = (norm.running_mean - never.running_mean).norm()
    assert not run.delete(batches=[9]).stale_buffers
    assert (norm.running_mean - never.running_mean).norm() < 0.01 * gap
    assert norm.num_batches_tracked == never.num_batches_tracked == 11
    assert train(keep=False).delete(batches=[9]).stale_buffers


def test_stand_ins_give_curvature_where_no_batch_is_kept(loop):
    never, left = loop("sgd", plain=True).train(40, batches=[2]), []
    for horizon in (0, 500):
        run = loop("sgd", keep=False, horizon=horizon).train(40)
        run.delete(batches=[2])
        left.append(run.distance(never))
    assert left[1] < 0.7 * left[0]


def test_the_audit_record_describes_the_change_that_was_made(loop):
    run = loop(method="correct").train(10)
    before = run.weights()
    audit = run.delete(batches=[4])
    v = run.weights() - before
    assert (audit.steps, audit.applied_at, audit.horizon, audit.guarantee) == ((4,), 10, 5, "approximate")
    assert audit.norm == pytest.approx(v.norm().item())
    assert json.loads(json.dumps(asdict(audit)))["sha256"] == hashlib.sha256(v.cpu().numpy().tobytes()).hexdigest()
