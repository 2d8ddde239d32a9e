import shutil

import numpy as np
import pytest
import torch
from flwr.app import Message
from safetensors.torch import load_file

import fedunlearn
from fedunlearn.clients import fedup
from fedunlearn.clients.site import ModelCache, Site
from fedunlearn.core.inference import accuracy
from fedunlearn.core.omitted import Omitted
from fedunlearn.core.state_dicts import sha256
from fedunlearn.data.sources import open_source
from fedunlearn.flower import wire
from fedunlearn.methods.fedup.messages import Centroids, Released
from fedunlearn.simulations.demo import EXPERIMENT
from fedunlearn.simulations.scenarios import scenario
from fedunlearn.storage.rounds import RoundLog


def held_out(run):
    return open_source(run.folder.settings).test(run.folder.config.data)


def predicted(run):
    return set(run.predict(held_out(run).x.numpy()).argmax(1).tolist())


def some_rows(run, client):
    return open_source(run.folder.settings).client_data(client, run.folder.config.data).train.ids[:10]


def stored(run, kind):
    return {artefact.key for artefact in run.folder.store.all(kind)}


@pytest.mark.parametrize("omitted", [False, True])
def test_whatever_rows_the_server_sets_aside_a_site_sums_each_of_its_rows_once(run, monkeypatch, tmp_path, omitted):
    config, summed, privatise = run.folder.config, [], fedup.privatise
    client_data, aside = (
        open_source(config.settings).client_data("1", config.data),
        tuple(some_rows(run, "1").tolist()) * 2,
    )
    monkeypatch.setattr(fedup, "privatise", lambda exact, *rest: summed.append(exact) or privatise(exact, *rest))
    site = Site("1", config, client_data, Omitted(rows=aside if omitted else ()), tmp_path / "site", ModelCache())
    fedup.release(site, Centroids(weights=RoundLog(run.folder).checkpoint(8).weights, aside=aside))
    assert summed[0].counts.sum() == summed[0].lengths.sum() == len(client_data.train)


@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_a_class_is_suppressed_by_default_and_the_others_are_kept(tmp_path, model):
    run = fedunlearn.train(
        EXPERIMENT, out=tmp_path, settings={"scenario.name": "none", "model.name": model, "rounds": 12}
    )
    others = held_out(run).without((), [7])
    before = accuracy(run.model(), others)
    assert 7 in predicted(run)
    receipt = run.forget(label=7)
    assert (receipt.method, receipt.guarantee, receipt.client_rounds) == ("fedup", "suppressed", 0)
    assert (receipt.details["epsilon"], receipt.details["delta"], receipt.details["filter"]) == (4, 1e-5, "fitted")
    assert "seeded" in receipt.details["noise"]
    assert 7 not in predicted(run) and accuracy(run.model(), others) >= before - 0.015


def test_suppressing_a_client_takes_away_the_class_that_it_alone_held(tmp_path):
    settings = {"scenario.name": "own-class", "data.clients": 4, "rounds": 10, "fedup.epsilon": 8}
    run = fedunlearn.train(EXPERIMENT, out=tmp_path, settings=settings)
    other = run.forget(label=5)
    assert 0 in predicted(run)
    request = run.forget("3", method="fedup")
    assert request.details["hidden_classes"] == [0, 5] and 0 not in predicted(run)
    assert run.restore(request.id).model_after == other.model_after


def test_the_filter_repairs_what_a_label_flipper_did(train, shared_data):
    run = train(data__source=shared_data / "mnist.npz", data__limit=6000, data__clients=4, scenario__name="label-flip")
    before = run.status().accuracy
    run.forget("3", method="fedup")
    assert accuracy(run.model(), held_out(run)) > before + 0.01


def test_restoring_one_request_keeps_the_others_and_restoring_all_gives_the_original(run):
    original = run.model_sha256
    one = run.forget(label=1)
    rest = [
        run.forget(label=2),
        run.forget("3", method="fedup"),
        run.forget("4", samples=some_rows(run, "4"), method="fedup"),
    ]
    assert [r.details["releases_asked_for"] for r in (one, *rest)] == [5, 0, 0, 1]
    assert run.status().clients["3"] == "suppressed" and run.forget(label=1) == one
    spent = run.status().details["epsilon_spent"]
    assert spent["4"] > spent["3"] == pytest.approx(4)
    restore = run.restore(one.id)
    assert run.restore(one.id) == restore and run.status().details["hidden_classes"] == [2]
    for request in rest:
        run.restore(request.id)
    assert run.model_sha256 == original and set(run.status().clients.values()) == {"active"}
    assert run.forget(label=1).id != one.id and run.verify().ok


def test_an_erasure_cannot_be_restored(run):
    with pytest.raises(fedunlearn.Refused, match="cannot be undone"):
        run.restore(run.forget("1", replay=0).id)


def test_with_centroids_uploaded_after_training_no_client_is_needed(train, tampered):
    def offline(message, context, call_next):
        raise AssertionError("a client was asked")

    run = fedunlearn.Run(train(fedup__upload="after-training").path, tampered(offline))
    details = run.forget("2", method="fedup").details
    assert (details["filter"], details["releases"], details["releases_asked_for"]) == ("fitted", 5, 0)


def test_exports_are_the_filtered_model_and_cannot_pass_for_the_bare_one(run, tmp_path):
    bare, x = run.model(), held_out(run).x
    run.forget(label=3)
    for name in ("m.safetensors", "m.pt2"):
        run.export(tmp_path / name)
    tensors = load_file(tmp_path / "m.safetensors")
    assert sha256(tensors) == run.model_sha256 == sha256(run.model().state_dict()) and tensors["up"].any()
    with pytest.raises(RuntimeError, match="Missing key"):
        bare.load_state_dict(tensors)
    exported = torch.export.load(tmp_path / "m.pt2").module()(x).softmax(1).detach()
    np.testing.assert_allclose(exported, run.predict(x.numpy()), atol=1e-5)
    assert not exported[:, 3].any()


def test_suppressions_outlast_training_and_erasure(run, train):
    label, client = run.forget(label=1), run.forget("2", method="fedup")
    old = set(run.folder.store.folder.glob("[cf][ei]*"))
    erasure = run.forget("3")
    assert run.status().details["suppressions"] == {label.id: "live", client.id: "live"}
    assert run.status().requests[-1].model_before == erasure.model_after and "3" not in stored(run, "spend")
    assert old and not any(path.exists() for path in old) and 1 not in predicted(run)
    train(out=run.path, rounds=12)
    status = run.status()
    assert set(status.details["suppressions"].values()) == {"live"} and 1 not in predicted(run)
    assert (status.requests[-1].refers_to, status.requests[-1].model_after) == (client.id, status.model_sha256)
    assert stored(run, "centroids") == {"0", "1", "4"} and run.verify().ok


def test_what_was_suppressed_can_then_be_erased_for_good(run, train):
    run.forget(label=1)
    request = run.forget("2", method="fedup")
    run.forget("2", method="retrain")
    assert run.forget(label=1, method="retrain").model_after == train(exclude="2", exclude_classes="1").model_sha256
    run.restore(request.id)
    assert run.status().clients["2"] == "forgotten" and "suppressions" not in run.status().details


def test_during_training_no_budget_is_spent_and_the_class_is_masked_at_once(run):
    run.folder.amend(
        config=run.folder.config.model_copy(update={"settings": run.folder.settings.model_copy(update={"rounds": 9})})
    )
    assert "fitted when it ends" in run.forget(label=1).details["note"]
    assert 1 not in predicted(run) and stored(run, "spend") == set()


def test_clients_refuse_a_release_past_their_budget(train):
    run = train(fedup__budget=5, fedup__upload="after-training")
    run.forget("0", replay=0)  # a new model needs new releases
    before = run.model_sha256
    with pytest.raises(fedunlearn.Refused, match="past its budget of 5"):
        run.forget("2", method="fedup")
    assert (run.model_sha256, run.status().clients["2"]) == (before, "active")
    assert "past its budget" in run.forget(label=1).details["note"] and 1 not in predicted(run)


def test_at_real_sites_two_releases_differ_and_the_sites_limits_hold(run, tampered, tmp_path):
    sums = []

    def site(limit):
        def mod(message, context, call_next):
            context.node_config |= {"privacy-budget": 16.0, "privacy-epsilon": limit, "privacy-delta": 1e-5}
            reply = call_next(message, context)
            sums.append(wire.decode(reply.content, Released).sums)
            return reply

        return fedunlearn.Run(shutil.copytree(run.path, tmp_path / f"site{len(sums)}"), tampered(mod))

    receipts = [site(4.0).forget(label=1) for _ in range(2)]
    assert not torch.equal(sums[0], sums[5]) and "operating system" in receipts[0].details["noise"]
    with pytest.raises(fedunlearn.Refused, match="at most epsilon 2"):
        site(2.0).forget("1", method="fedup")


def test_clients_with_one_row_or_without_a_class_take_part(train):
    run = train(data__clients=40, data__alpha=0.05, rounds=2, fedup__centroids=2, fedup__epsilon=16)
    shapes = run.forget(label=1) and {
        run.folder.store.read(a)["counts"].shape for a in run.folder.store.all("centroids")
    }
    assert shapes == {(20,)} and stored(run, "centroids") == run.folder.exclusions().eligible


def test_bad_settings_and_a_model_with_no_split_are_refused(train):
    for settings, reason in [
        ({"fedup__epsilon": 0}, "greater than 0"),
        ({"fedup__epsilon": 20}, "past the budget"),
        ({"fedup__split": "nowhere"}, "not a module"),
    ]:
        with pytest.raises(fedunlearn.Refused, match=reason):
            train(**settings)
    with pytest.raises(fedunlearn.Refused, match="no linear layer"):
        train(model__name="tests.models:no_linear_layer", rounds=1).forget("1", method="fedup")


def test_the_command_says_first_that_nothing_is_erased_and_ray_gives_the_same_filter(run, cli, tmp_path):
    expected = fedunlearn.Run(shutil.copytree(run.path, tmp_path / "other")).forget(label=3)
    first_line, *_, last = cli("forget", run.path, "--class", "3", "--engine", "ray").splitlines()
    assert first_line.startswith("Suppressed, not erased: the weights still hold") and "--method retrain" in first_line
    assert run.model_sha256 == expected.model_after
    assert cli("restore", run.path, last.split()[1], "--json")["model_after"] == expected.model_before


def test_erasing_someone_else_leaves_a_suppression_reversible(run, train):
    suppressions = [run.forget("2", method="fedup"), run.forget("4", samples=some_rows(run, "4"), method="fedup")]
    run.forget("3", method="retrain")
    for request in suppressions:
        run.restore(request.id)
    assert run.model_sha256 == train(exclude="3").model_sha256


def test_suppressing_backdoored_rows_pushes_the_backdoor_away_and_honest_rows_cost_nothing(train, shared_data):
    run = train(
        data__source=shared_data / "mnist.npz",
        data__limit=6000,
        data__partition="iid",
        scenario__name="rows",
        rounds=14,
    )
    config, test = run.folder.config, held_out(run)
    story, source = scenario(config.settings, config.data), open_source(config.settings)
    clean, stamped = accuracy(run.model(), test), story.probe(test)
    honest = run.forget("1", samples=source.client_data("1", config.data).train.ids[:600], method="fedup")
    assert honest.details["pushed_away"] == [] and accuracy(run.model(), stamped) > 0.8
    assert run.forget("3", samples=story.target(source).samples, method="fedup").details["pushed_away"] == [0]
    assert accuracy(run.model(), stamped) < 0.2 and accuracy(run.model(), test) > clean - 0.03


@pytest.mark.parametrize("change", [lambda reply: {"sums": reply.sums + 3e38}, lambda reply: {"multiplier": 1e308}])
def test_one_absurd_release_does_not_spoil_the_filter(run, tampered, change):
    def spoil(message, context, call_next):
        reply = call_next(message, context)
        if context.node_config["client-id"] != "2":
            return reply
        body = wire.decode(reply.content, Released)
        return Message(wire.encode(body.model_copy(update=change(body))), reply_to=message)

    details = fedunlearn.Run(run.path, tampered(spoil)).forget(label=1).details
    assert (details["filter"], details["missing"]) == ("fitted", ["2"])
