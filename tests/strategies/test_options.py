"""Dry runs, holds, noise, and curvature from the server's rows."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fedunlearn
from fedunlearn.core.trajectory import TrainState
from fedunlearn.data.sources import open_source
from fedunlearn.methods.lmcleaner.curvature import Curvature
from fedunlearn.methods.lmcleaner.server_rows import ServerRows
from fedunlearn.models.building import rebuild
from fedunlearn.simulations.demo import EXPERIMENT
from fedunlearn.storage.request import Request, Target
from fedunlearn.storage.rounds import RoundLog
from fedunlearn.strategies.unlearners.lmcleaner.history import History
from tests.yardstick import Yardstick


def files(run):
    return {path.name for path in run.folder.store.folder.iterdir()}


@pytest.mark.parametrize(
    ("options", "work"),
    [
        ({}, {"rounds_rewritten": 8, "client_work": 1}),
        ({"method": "retrain"}, {"from_round": 1, "client_rounds": 8}),
        ({"method": "fedup"}, {"releases_needed": 4, "epsilon": 4}),
    ],
)
def test_a_dry_run_reports_the_work_and_changes_nothing(run, snapshot, options, work):
    before = snapshot(run.path)
    plan = run.forget("1", dry_run=True, **options)
    assert plan.state == "dry-run" and work.items() <= plan.details.items() and snapshot(run.path) == before


def test_a_held_erasure_can_be_undone_even_after_more_training(run, train):
    old = files(run)
    held = run.forget("1", hold=True)
    assert held.model_after != held.model_before and held.details["erased_from_disk"] is False and old < files(run)
    train(out=run.path, rounds=10)
    assert run.restore(held.id).model_after == held.model_before and files(run) == old
    assert train(out=run.path, rounds=10).model_sha256 == train(rounds=10).model_sha256 and run.verify().ok


@pytest.mark.parametrize("end", [lambda run, held: run.commit(held.id), lambda run, held: run.forget("2", replay=0)])
def test_a_commit_or_the_next_request_ends_the_hold(run, end):
    old = {name for name in files(run) if name.startswith("updates")}
    held = run.forget("1", hold=True)
    end(run, held)
    commit = run.status().requests[1]
    assert (commit.action, commit.refers_to, commit.model_after) == ("commit", held.id, held.model_after)
    assert old.isdisjoint(files(run)) and run.verify().ok
    with pytest.raises(fedunlearn.Refused, match="has been committed"):
        run.restore(held.id)


def test_noise_is_scaled_to_the_correction_and_composed():
    start = TrainState(torch.cat([torch.full((40_000,), 0.01), torch.ones(2)]))
    request = Request(target=Target(clients=["1"]), epsilon=1)
    noised, record = History(multipliers=[3.731]).add_noise(request, start, torch.zeros(40_002), size=40_000)
    assert (noised.weights - start.weights)[:-2].std().item() == pytest.approx(3.731 * 2, rel=0.03)
    assert noised.weights[-2:].tolist() == [1, 1] and record.total_epsilon == pytest.approx(1.47, abs=0.01)


def test_noise_that_would_ruin_the_model_gives_way_to_retraining(run, train, tmp_path):
    slight = fedunlearn.Run(shutil.copytree(run.path, tmp_path / "other"))
    row = open_source(run.folder.settings).client_data("1", run.folder.config.data).train.ids[0]
    noise = slight.forget("1", samples=[row], epsilon=500).details["noise"]
    assert noise["error_bound"] > 0 and "conditional_on" in noise
    assert run.forget("1", epsilon=1).model_after == train(exclude="1").model_sha256
    with pytest.raises(fedunlearn.Refused, match="must be checked by clients"):
        run.forget("2", epsilon=1, replay=0)


def test_curvature_from_data_is_refused_without_rows(run):
    with pytest.raises(fedunlearn.Refused, match="needs rows on the server"):
        run.forget("1", curvature="ggn")


def test_the_response_from_rows_is_the_dense_matrix_power(train, client_files):
    run = train(data__source=client_files("a", "b"), model__name="tests.models:Fragile", data__test_share=0, rounds=1)
    config, log = run.folder.config, RoundLog(run.folder)
    rows, theta, v = (
        open_source(config.settings).client_data("a", config.data).train,
        log.checkpoint(0).weights,
        torch.ones(10),
    )

    def loss(flat):
        return F.cross_entropy(rows.x.double() @ flat[:8].view(2, 4).T + flat[8:], rows.y)

    step = torch.eye(10) - 0.1 * (torch.autograd.functional.hessian(loss, theta.double()) + 0.2 * torch.eye(10))
    v[:4] = -1
    source = ServerRows(
        log, {"a", "b"}, rebuild(config), rows, Curvature("exact", 0.2), config.settings.local, config.loss()
    )
    torch.testing.assert_close(v + source.during(range(1, 2))(1)(v), (step.matrix_power(3) @ v.double()).float())


def test_each_mode_forgets_with_a_few_rows_on_the_server(tmp_path):
    settings = {"lmcleaner.rows": tmp_path / "rows.npz", "rounds": 20, "seed": 1}
    run = fedunlearn.train(EXPERIMENT, out=tmp_path / "run", settings=settings)
    test, yardstick = open_source(run.folder.settings).test(run.folder.config.data), Yardstick(run.folder)
    np.savez(tmp_path / "rows.npz", x=test.x[:100], y=test.y[:100])
    before = yardstick.score(run.model())
    for mode in ("ggn", "exact", "low_rank", "diag"):
        copy = fedunlearn.Run(shutil.copytree(run.path, tmp_path / mode))
        receipt = copy.forget("3", curvature=mode)
        assert receipt.details["curvature"] == mode and yardstick.score(copy.model()).kl < 0.05 * before.kl
        assert mode != "ggn" or receipt.client_rounds == 2


def test_past_the_horizon_the_correction_is_carried_unchanged(train):
    run = train(data__clients=10, fraction=0.3, rounds=12, lmcleaner__horizon=1, log__precision="float32")
    log = RoundLog(run.folder)
    last, client = min((log.rounds_of([c])[-1], c) for c in run.status().clients if log.rounds_of([c]))
    old = [log.checkpoint(t).weights.clone() for t in (last, last + 1, 12)]
    run.forget(client, replay=0)
    v = [log.checkpoint(t).weights - weights for t, weights in zip((last, last + 1, 12), old, strict=True)]
    assert last < 10 and (v[2] - v[1]).norm() < 1e-3 * (v[1] - v[0]).norm()
