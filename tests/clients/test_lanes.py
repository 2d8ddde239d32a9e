"""Clients that train side by side get the model's own steps, and bytes that owe nothing to each other."""

import gc
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from fedunlearn.clients import side_by_side, training
from fedunlearn.clients.lanes import planning
from fedunlearn.clients.local_round import LocalRound
from fedunlearn.clients.site import ModelCache, Site
from fedunlearn.core import state_dicts
from fedunlearn.core.messages import Train
from fedunlearn.core.omitted import NOTHING
from fedunlearn.data.sources import open_source
from fedunlearn.models.building import rebuild
from fedunlearn.settings import loading
from fedunlearn.simulations.training import plan
from fedunlearn.system import compute

OWN = "tests.clients.lane_models:"
ORDINARY = ["mlp", "lenet", "cnn", "wide-cnn", *(OWN + name for name in ("Tutorial", "Attention", "colour", "tied"))]
EQUAL = {"data.partition": "iid", "data.limit": 445, "data.clients": 8}
OPTIMISERS = {
    "momentum": {"local.momentum": 0.9, "local.weight-decay": 0.01},
    "adamw": {"local.optimizer": "adamw", "local.lr": 0.001, "local.weight-decay": 0.1},
    "fedprox": {"strategy": "fedprox", "server.mu": 1.0},
}
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


@pytest.fixture(params=DEVICES)
def rounds(request):
    """Gives a round for each client of a planned run."""

    def rounds(model, **changes):
        settings = {"model.name": model, "data.limit": 500, "local.batch-size": 16, "local.epochs": 2} | changes
        experiment = loading.load(None, settings | {"device": request.param}, None, Path.cwd())
        source, models = open_source(experiment.settings), ModelCache()
        config = (manifest := plan(experiment, source)[0]).config
        task = Train(round=1, weights=state_dicts.to_vector(rebuild(config).state_dict(), config.layout))
        sites = (Site(c, config, source.client_data(c, config.data), NOTHING, Path(), models) for c in manifest.clients)
        return [LocalRound.of(site, task) for site in sites if site.data.train]

    with (
        compute.reproducible(loading.parse({"device": request.param})),
        torch.backends.cudnn.flags(True, allow_tf32=False, deterministic=True),
    ):
        yield rounds


def together(works):
    groups = list(side_by_side.groups(works))
    assert max(map(len, groups)) > 1
    return [each for group in groups for each in zip(group, *side_by_side.train(group), strict=True)]


def assert_as_one_by_one(works):
    assert all(work.lane_sizes for work in works)
    for work, weights, loss in together(works):
        own, start = training.train_alone(replace(work, lane_sizes=())), work.task.weights
        assert (weights.cpu() - own.weights).norm() <= 2e-3 * (own.weights - start).norm()
        assert loss == pytest.approx(own.loss, rel=1e-3)


@pytest.mark.parametrize("model", ORDINARY)
def test_lanes_agree_with_one_by_one_to_rounding(rounds, model):
    assert_as_one_by_one(rounds(model, **EQUAL))


@pytest.mark.parametrize("optimiser", OPTIMISERS)
def test_so_they_do_for_uneven_clients_under_each_optimiser(rounds, optimiser):
    assert_as_one_by_one([work for work in rounds("mlp", **OPTIMISERS[optimiser]) if work.lane_sizes])


def test_so_they_do_for_another_task(rounds):
    assert_as_one_by_one(rounds("mlp", task="regression", **EQUAL))


def test_a_model_that_mixes_rows_is_not_padded(rounds):
    assert_as_one_by_one(works := rounds(OWN + "Centred", **EQUAL))
    assert {work.lane_sizes for work in works} == {(15, 15), (15, 14)}


@pytest.mark.parametrize("model", [*ORDINARY, OWN + "dropping"])
@pytest.mark.parametrize("count", [3, 8])
def test_a_clients_bytes_are_the_same_alone_as_beside_others(rounds, model, count):
    for work, weights, _ in together(rounds(model, **EQUAL, **OPTIMISERS["adamw"] if count == 3 else {})[-count:]):
        assert training.train_alone(work).weights.equal(weights.cpu())


def test_each_client_drops_out_units_of_its_own(rounds):
    work = rounds(OWN + "dropping", **EQUAL)[0]
    other = replace(work, site=replace(work.site, id="other"))  # its batches are still the first's
    weights, _ = side_by_side.train([work, other])
    assert work.lane_sizes and not weights[0].allclose(weights[1])


@pytest.mark.parametrize(
    "model",
    [
        "Branching",
        "Noisy",
        "Skipping",
        "Counting",
        "OwnGradient",
        "Hooked",
        "Aliased",
        "OwnGenerator",
        "Logging",
        "Waiting",
        "Printing",
    ],
)
def test_a_model_that_does_more_than_its_recording_shows_takes_no_lane(rounds, model):
    assert not any(work.lane_sizes for work in rounds(OWN + model))


def test_a_number_of_lanes_that_rounds_in_another_way_is_not_used(rounds, monkeypatch):
    def off_by_a_bit(trial, lanes, x=None):
        vectors, outputs = take(trial, lanes, x)
        return vectors * (1 + 2e-7 * (lanes in (1, 7, 8))), outputs

    take = planning.TrialStep.take
    monkeypatch.setattr(planning.TrialStep, "take", off_by_a_bit)
    work = rounds("mlp", **EQUAL)[0]
    lanes = work.site.lanes
    assert {lanes.width(work.lane_sizes, clients) for clients in range(1, 9)}.isdisjoint({1, 7, 8})
    assert lanes.width(work.lane_sizes, 1) == lanes.limits.reference


def test_a_garbage_collection_during_the_recording_is_not_taken_for_the_models_doing(rounds):
    def timed(phase, info):
        time.perf_counter()

    threshold = gc.get_threshold()
    gc.callbacks.append(timed)
    gc.set_threshold(5)
    try:
        assert rounds("mlp", **EQUAL)[0].lane_sizes and gc.isenabled()
    finally:
        gc.set_threshold(*threshold)
        gc.callbacks.remove(timed)
