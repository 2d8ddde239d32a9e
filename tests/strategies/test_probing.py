"""LMCleaner's promises when clients can be reached: retraining's quality, for no more work than was allowed."""

import shutil
import statistics
from collections import Counter
from contextlib import contextmanager

import pytest
import torch

import fedunlearn
from fedunlearn.core.messages import Train, Trained
from fedunlearn.data.sources import open_source
from fedunlearn.flower import wire
from fedunlearn.methods.lmcleaner.probes import Probes
from fedunlearn.simulations.demo import EXPERIMENT
from fedunlearn.simulations.scenarios import scenario
from fedunlearn.storage.rounds import RoundLog
from tests.yardstick import Yardstick

CNN = {"model.name": "cnn", "local.momentum": 0.9, "local.lr": 0.02, "local.epochs": 1}


@pytest.fixture(scope="module")
def _trained(tmp_path_factory):
    return fedunlearn.train(EXPERIMENT, out=tmp_path_factory.mktemp("trained")).path


@pytest.fixture
def copy(_trained, tmp_path_factory):
    """Copies of the demo's run: ten clients, thirty rounds."""
    return lambda engine="local": fedunlearn.Run(
        shutil.copytree(_trained, tmp_path_factory.mktemp("copy") / "r"), engine
    )


@pytest.fixture
def training(tampered):
    """Makes an engine that gives each training's client, task and reply to `change`, which may return another reply."""

    def training(change):
        def mod(message, context, call_next):
            reply = call_next(message, context)
            if message.metadata.message_type == Train.message_type and not reply.has_error():
                task, trained = wire.decode(message.content, Train), wire.decode(reply.content, Trained)
                reply.content = wire.encode(change(context.node_config["client-id"], task, trained) or trained)
            return reply

        return tampered(mod)

    return training


def erased(folder, seeds, settings=None, rows=False):
    """For each seed: the receipt, and the scores before it, after it, of the retrain and of a second retrain."""
    for seed in seeds:
        run = fedunlearn.train(EXPERIMENT, out=folder / str(seed), settings={"seed": seed} | (settings or {}))
        config, before = run.folder.config, run.model()
        own = open_source(config.settings).client_data("3", config.data).train
        samples = list(own.ids[scenario(config.settings, config.data).chosen(own)]) if rows else None
        yardstick, receipt = Yardstick(run.folder, samples or ()), run.forget("3", samples=samples)
        yield receipt, *map(yardstick.score, (before, run.model(), yardstick.reference, yardstick.reordered))


def assert_like_retraining(results):
    """One retrain's noise is itself a draw, so the KL is judged over the seeds."""
    for _, _, after, retrained, other in results:
        assert abs(after.backdoor - retrained.backdoor) <= max(0.02, abs(other.backdoor - retrained.backdoor))
        assert abs(after.accuracy - retrained.accuracy) <= max(0.015, abs(other.accuracy - retrained.accuracy))
    assert statistics.median(after.kl / other.kl for _, _, after, _, other in results) <= 1.5
    assert any(before.kl > 2 * other.kl for _, before, *_, other in results)  # there was something to erase


def test_calm_training_is_erased_for_a_tenth_of_the_work_and_the_estimate_says_how_well(tmp_path):
    results = list(erased(tmp_path, range(5)))
    assert_like_retraining(results)
    assert all(receipt.guarantee == "approximate" and receipt.client_work <= 0.1 for receipt, *_ in results)
    errors = [after.kl / receipt.details["estimated_kl"] for receipt, _, after, *_ in results]
    assert 1 / 3 <= statistics.median(errors) <= 3


def test_noisy_training_calls_for_more_work_up_to_a_fifth(tmp_path):
    results = list(erased(tmp_path, range(3), CNN))
    assert_like_retraining(results)
    assert all(0.1 < receipt.client_work <= 0.2 and "escalated_at" in receipt.details for receipt, *_ in results)


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": "fedprox"},
        {"strategy": "fedadam"},
        {"strategy": "fedmedian"},
        {"data.clients": 20, "fraction": 0.5},
        {"local.lr": 0.05, "local.epochs": 1},
    ],
    ids=str,
)
def test_it_holds_under_other_rules_partial_participation_and_too_little_training(tmp_path, settings):
    results = list(erased(tmp_path, range(3), settings))
    assert_like_retraining(results)
    assert all(receipt.client_work <= 0.2 for receipt, *_ in results)


def test_under_server_momentum_which_magnifies_every_error_the_backdoor_still_goes(tmp_path):
    for receipt, before, after, retrained, _ in erased(tmp_path, range(2), {"strategy": "fedavgm"}):
        assert receipt.client_work <= 0.2 and after.kl < 0.02 * before.kl
        assert abs(after.backdoor - retrained.backdoor) <= 0.02 and abs(after.accuracy - retrained.accuracy) <= 0.015


def test_rows_are_erased_as_well_and_their_client_stays(tmp_path):
    assert_like_retraining(list(erased(tmp_path, range(3), rows=True)))
    assert fedunlearn.Run(tmp_path / "0").status().clients["3"] == "active"


@pytest.mark.parametrize("effort", [None, 0.05, 0.3, 0.7])
def test_the_receipt_gives_the_work_that_clients_did_and_effort_bounds_it(copy, training, effort):
    trained = Counter()
    run = copy(training(lambda client, task, reply: trained.update({client: reply.rows})))
    retraining = 30 * sum(stats.rows for client, stats in RoundLog(run.folder).cohort(1).items() if client != "3")
    planned, receipt = run.forget("3", effort=effort, dry_run=True), run.forget("3", effort=effort)
    assert receipt.client_work == pytest.approx(trained.total() / retraining, abs=1e-4) and "3" not in trained
    assert (effort or 0.1) / 2 < receipt.client_work <= planned.details["client_work"] <= (effort or 0.2)


def test_an_effort_of_one_is_retraining_even_after_an_approximate_erasure(copy):
    expected, run = copy().forget("3", method="retrain").model_after, copy()
    assert copy().forget("3", effort=1).model_after == expected != run.forget("3").model_after
    receipt = run.forget("3", effort=1)
    assert (receipt.guarantee, receipt.model_after, receipt.client_work) == ("exact", expected, 1)


@pytest.mark.parametrize("effort", [0, -0.1, 1.5, float("nan")])
def test_an_effort_that_is_no_share_is_refused(run, effort):
    with pytest.raises(fedunlearn.Refused, match="effort"):
        run.forget("1", effort=effort)


def test_an_effort_that_cannot_pay_for_the_request_is_refused_with_the_least_that_can(copy):
    with pytest.raises(fedunlearn.Refused, match=r"Raise it to 0\.2 or more"):
        copy().forget("3", replay=6, effort=0.1)


def test_an_effort_that_pays_for_no_client_publishes_nothing(copy):
    with pytest.raises(fedunlearn.FedUnlearnError, match=r"no client ran any round again\. Raise --effort"):
        copy().forget("3", effort=1e-4)


def test_among_few_sites_it_retrains_where_that_is_nearly_as_cheap_and_else_probes_every_round(train):
    receipt = train(data__clients=3, rounds=30).forget("1")
    assert (receipt.guarantee, receipt.model_after) == (
        "exact",
        train(data__clients=3, rounds=30, exclude="1").model_sha256,
    )
    receipt = train(data__clients=6, data__alpha=100, rounds=30).forget("1")
    assert receipt.details["probed"] + receipt.details["replayed"] >= 27 and receipt.client_work < 0.3


def test_another_client_takes_the_turn_of_one_that_fails_and_it_is_not_asked_again(copy, training):
    asked = Counter()

    def fail(client, task, reply):
        asked[client] += 1
        assert client != busiest

    turns = Counter()
    usual = copy(training(lambda client, task, reply: turns.update([client]))).forget("3")
    ((busiest, _),) = turns.most_common(1)
    run = copy(training(fail))
    yardstick, receipt = Yardstick(run.folder), run.forget("3")
    assert (
        asked[busiest] == 1 and receipt.details["absent"] == [busiest] and f'"{busiest}"' in receipt.qualifications[0]
    )
    assert receipt.details["probed"] >= usual.details["probed"]
    assert abs(yardstick.score(run.model()).backdoor - yardstick.score(yardstick.reference).backdoor) <= 0.02


class TestAProberLeavesLater:
    """The first pixel of the digits is always blank. So no training moves its weight, and a mark there stays."""

    @pytest.fixture
    def marked(self, copy, training):
        def mark(client, task, reply):
            first = torch.arange(len(reply.weights)) == 0
            return reply.model_copy(update={"weights": reply.weights + 0.01 * (client == "5") * first})

        run = copy(training(mark))
        run.forget("3")
        run = fedunlearn.Run(run.path)
        assert self.mark(run) > 0.01
        return run

    def mark(self, run):
        log = RoundLog(run.folder)
        return abs(float(log.checkpoint(log.rounds).weights[0] - log.checkpoint(0).weights[0]))

    @pytest.mark.parametrize("between", ["", "7"])
    def test_its_responses_leave_with_it(self, marked, between):
        for client in between:
            marked.forget(client)
        assert not marked.forget("5").qualifications and self.mark(marked) < 1e-3

    def test_from_the_log_alone_they_stay_and_the_receipt_says_so_until_clients_work_again(self, marked):
        assert any("still in their shift" in text for text in marked.forget("5", replay=0).qualifications)
        assert self.mark(marked) > 0.005
        assert not marked.forget("7").qualifications and self.mark(marked) < 1e-3


def test_five_erasures_in_turn_end_within_the_noise_of_one_of_all_five(copy):
    in_turn, together = copy(), copy()
    yardstick = Yardstick(in_turn.folder, others="0124")
    estimates = [in_turn.forget(client).details["estimated_kl"] for client in "3012"]
    assert estimates == sorted(estimates)
    in_turn.forget("4")
    together.forget(list("30124"))
    ours, theirs = yardstick.score(in_turn.model()), yardstick.score(together.model())
    assert ours.kl <= theirs.kl + yardstick.noise().kl and abs(ours.accuracy - theirs.accuracy) <= 0.015


def test_a_loss_that_was_never_sent_gives_no_ratio(copy, training):
    details = copy(training(lambda client, task, reply: reply.model_copy(update={"loss": None}))).forget("3").details
    assert "loss_ratio" not in details and "loss_ratio" in copy().forget("3").details


class TestAFailedCheck:
    @pytest.fixture(autouse=True)
    def _probes_push_the_wrong_way(self, monkeypatch):
        measure = Probes.measure
        monkeypatch.setattr(Probes, "measure", lambda *arguments: -3 * measure(*arguments))

    def test_ends_in_retraining_by_default(self, copy):
        receipt = copy().forget("3")
        assert (receipt.guarantee, receipt.model_after) == ("exact", copy().forget("3", method="retrain").model_after)
        assert len(receipt.details["rejected"]) == 1 and receipt.client_work > 1

    def test_publishes_nothing_where_effort_forbids_that(self, copy):
        before = (run := copy()).model_sha256
        with pytest.raises(fedunlearn.FedUnlearnError, match=r"failed its check.*Raise --effort"):
            run.forget("3", effort=0.2)
        assert (run.model_sha256, run.status().clients["3"], run.verify().ok) == (before, "barred", True)


@contextmanager
def only_online(engine, folder, count):
    with engine(folder) as backend:
        clients = backend.online()[:count]
        backend.online = lambda: clients
        yield backend


class TestWithTooFewClients:
    @pytest.fixture
    def nobody(self, tampered):
        return lambda folder: only_online(tampered(lambda message, context, real: real(message, context)), folder, 2)

    def test_what_the_log_vouches_for_is_published_and_repaired_when_they_return(self, copy, nobody):
        run = copy(nobody)
        smallest = min((cohort := RoundLog(run.folder).cohort(1)).keys() - {"3"}, key=lambda c: cohort[c].rows)
        first = run.forget(smallest)
        assert (first.client_work, first.details["checked"], first.details["follow_up"]) == (0, False, "owed")
        assert "estimated_kl" not in first.details
        reference, unrepaired = copy(), RoundLog(run.folder).checkpoint(30).weights.clone()
        reference.forget(smallest, method="retrain")
        fedunlearn.train(out=run.path)
        second, retrained = run.status().requests[1], RoundLog(reference.folder).checkpoint(30).weights
        assert (second.action, second.refers_to, second.details["checked"]) == ("follow-up", first.id, True)
        assert (RoundLog(run.folder).checkpoint(30).weights - retrained).norm() < (unrepaired - retrained).norm()

    def test_otherwise_the_target_is_barred_and_the_request_waits_for_them(self, copy, nobody, cli):
        before = (run := copy(nobody)).model_sha256
        with pytest.raises(fedunlearn.FedUnlearnError, match=r"is waiting, and its target is barred.*--replay 0"):
            run.forget(list("01234"))
        assert (run.model_sha256, run.status().clients["3"], run.verify().ok) == (before, "barred", True)
        assert "too few clients answered" in cli("status", run.path)
        fedunlearn.train(out=run.path)
        (receipt,) = run.status().requests
        assert (receipt.state, receipt.waits_for, receipt.details["checked"]) == ("done", None, True)

    def test_replay_0_forces_it_and_the_receipt_gives_the_doubt(self, copy, nobody):
        run = copy(nobody)
        with pytest.raises(fedunlearn.FedUnlearnError, match="is waiting"):
            run.forget(list("01234"))
        receipt = run.forget(list("01234"), replay=0)
        assert receipt.model_after != receipt.model_before and "does not vouch" in receipt.qualifications[0]
        fedunlearn.train(out=run.path)
        assert all(request.state == "done" for request in run.status().requests) and run.verify().ok
