"""Workers sum and write their own clients' updates, and nothing of the result follows how the work was shared."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedunlearn.core import update_sum
from fedunlearn.core.update_sum import UpdateSum
from fedunlearn.simulations.backends.base import WorkerBackend
from fedunlearn.storage import update_writer
from fedunlearn.storage.forget_request import ForgetRequest
from fedunlearn.storage.rounds import RoundLog
from fedunlearn.strategies.unlearners.lmcleaner import rerunning, rewriting
from tests.test_every_method import Crash

MANY = {"data__clients": 24, "data__alpha": 2, "rounds": 5}


@given(st.permutations(range(12)), st.integers(0, 12))
def test_a_sum_has_the_same_bytes_in_any_order_and_grouping(order, cut):
    rng = torch.Generator().manual_seed(0)
    updates = torch.randn(12, 500, generator=rng) * 10.0 ** torch.randint(-14, 1, (12, 500), generator=rng)
    rows = torch.randint(1, 900, (12,), generator=rng)
    whole, first, second = (UpdateSum(500, updates.device) for _ in range(3))
    whole.add(updates, rows.tolist())
    for total, own in ((first, order[:cut]), (second, order[cut:])):
        total.add(updates[own], rows[own].tolist())
    second.merge(first.values, first.rows)
    assert second.values.equal(whole.values)
    true = rows.double() @ updates.double() / rows.sum()
    torch.testing.assert_close(update_sum.mean(whole.values, whole.rows), true.float(), rtol=1e-6, atol=1e-7)


def logged(run):
    log = RoundLog(run.folder)
    return torch.cat([log.updates(t).named(sorted(log.cohort(t))) for t in range(1, log.rounds + 1)])


def parts(run):
    return len(run.folder.store.starting("update-part", "3/"))


@pytest.mark.parametrize("options", [{}, {"replay": 0}, {"effort": 0.6}])
def test_the_model_the_log_and_an_erasure_are_the_same_from_many_files_and_workers(
    train, request, monkeypatch, options
):
    monkeypatch.setattr(rerunning, "HELD_VALUES", 60_000)
    alone = train(**MANY, workers=1)
    trained, log, erased = alone.model_sha256, logged(alone), alone.forget("2", **options).model_after
    request.getfixturevalue("pooling")
    monkeypatch.setattr(update_writer, "PART_BYTES", 100_000)
    monkeypatch.setattr(rewriting, "JOB_VALUES", 1)
    pooled = train(**MANY)
    assert pooled.model_sha256 == trained and logged(pooled).equal(log) and parts(pooled) > 2
    assert pooled.forget("2", **options).model_after == erased and logged(pooled).equal(logged(alone))
    assert parts(alone) == 1 and pooled.verify().ok and not pooled.folder.store.strays()


def test_a_client_that_asks_to_go_while_it_trains_is_not_in_that_round(train, monkeypatch):
    def asking(backend, writer, *arguments):
        results = real(backend, writer, *arguments)
        if not run.status().requests:
            assert "1" in writer.clients
            run.submit(ForgetRequest(clients=["1"]))
        return results

    def stop(*_):
        raise Crash

    run, real = train(rounds=1), WorkerBackend.run_into
    monkeypatch.setattr(WorkerBackend, "run_into", asking)
    monkeypatch.setattr("fedunlearn.strategies.pipeline.serve_waiting", stop)
    with pytest.raises(Crash):
        train(out=run.path, rounds=2)
    log = RoundLog(run.folder)
    assert "1" in log.cohort(1) and "1" not in log.cohort(2) and not run.folder.store.strays()
    step = log.checkpoint(2).weights - log.checkpoint(1).weights
    rows = torch.tensor([float(stats.rows) for stats in log.cohort(2).values()])
    assert (rows @ log.updates(2).named(list(log.cohort(2))) / rows.sum() - step).norm() < 0.02 * step.norm()


def test_a_client_that_diverges_in_a_lane_costs_only_its_own_reply(train, client_files):
    folder = client_files(*"abcdef")
    arrays = dict(np.load(folder / "c.npz"))
    np.savez(folder / "c.npz", x=arrays["x"] * 1e30, y=arrays["y"])
    settings = {"data__source": folder, "data__test_share": 0.0, "rounds": 3, "workers": 1}
    run = train(**settings)
    assert {reply.client for reply in run.status().dropped_replies} == {"c"}
    assert run.model_sha256 == train(**settings, exclude="c").model_sha256
