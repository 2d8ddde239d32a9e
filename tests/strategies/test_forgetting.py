import shutil

import pytest
import torch
from safetensors.torch import load_file

import fedunlearn
from fedunlearn.flower import wire
from fedunlearn.methods.aggregators import weighted_mean
from fedunlearn.methods.lmcleaner import secant
from fedunlearn.simulations.backends.local import LocalBackend
from fedunlearn.simulations.demo import EXPERIMENT
from fedunlearn.storage.forget_request import ForgetRequest
from fedunlearn.storage.rounds import RoundLog
from fedunlearn.storage.stored_updates import StoredUpdates
from fedunlearn.strategies.loop import Loop
from fedunlearn.strategies.unlearners.lmcleaner.method import LMCleanerUnlearner
from tests.strategies.test_fedup import some_rows
from tests.yardstick import Yardstick


def assert_close_to_retraining(run, before, yardstick):
    before, after, retrained = (yardstick.score(model) for model in (before, run.model(), yardstick.reference))
    assert before.backdoor > retrained.backdoor + 0.2
    assert abs(after.backdoor - retrained.backdoor) <= 0.02
    assert abs(after.accuracy - retrained.accuracy) <= 0.015
    assert after.kl <= 0.03 * before.kl


def test_an_erasure_between_rounds_holds_through_the_rest_of_training(tmp_path):
    run = fedunlearn.train(EXPERIMENT, out=tmp_path / "run", settings={"rounds": 24})
    before = run.model()
    run.forget("3")
    fedunlearn.train(out=run.path, settings={"rounds": 30})
    assert_close_to_retraining(run, before, Yardstick(run.folder))
    assert RoundLog(run.folder).rounds_of(["3"]) == []


def test_retrain_equals_a_fresh_run_without_the_client(train):
    settings = {"model__name": "tests.models:Awkward", "fraction": 0.6}
    run = train(**settings)
    before = run.model_sha256
    receipt = run.forget("1", method="retrain")
    assert before == receipt.model_before != receipt.model_after == train(**settings, exclude="1").model_sha256
    assert receipt.guarantee == "exact"


def test_retrain_is_exact_after_an_approximate_erasure(train, run):
    run.forget("1", replay=0)
    other = fedunlearn.Run(shutil.copytree(run.path, run.path.with_name("other")))
    assert run.forget("1", method="retrain").model_after == train(exclude="1").model_sha256
    assert other.forget("2", method="retrain").model_after == train(exclude="1,2").model_sha256


def test_retrain_starts_at_the_last_clean_round(train):
    run = train(data__clients=10, fraction=0.2)
    first, client = max((min(RoundLog(run.folder).rounds_of([c]), default=0), c) for c in run.status().clients)
    assert first > 2
    receipt = run.forget(client, method="retrain")
    assert receipt.client_rounds == 8 - first + 1
    assert receipt.model_after == train(data__clients=10, fraction=0.2, exclude=client).model_sha256


def test_replaying_every_round_is_retraining(train, run):
    receipt = run.forget(["1", "3"], replay=8)
    assert (receipt.guarantee, receipt.model_after) == ("exact", train(exclude="1,3").model_sha256)


@pytest.mark.parametrize("rounds", [1, 2])
def test_a_request_too_early_for_curvature_is_replayed_exactly(train, rounds):
    receipt = train(rounds=rounds).forget("1")
    assert (receipt.guarantee, receipt.model_after) == ("exact", train(rounds=rounds, exclude="1").model_sha256)


def test_a_client_that_was_never_picked_is_barred_and_the_model_stays(train):
    run = train(data__clients=10, fraction=0.1, rounds=3)
    idle = next(client for client in run.status().clients if not RoundLog(run.folder).rounds_of([client]))
    receipt = run.forget(idle)
    assert (receipt.guarantee, receipt.model_after, receipt.client_rounds) == ("exact", receipt.model_before, 0)
    longer = {"data__clients": 10, "fraction": 0.1, "rounds": 40}
    assert train(out=run.path, **longer).model_sha256 == train(**longer, exclude=idle).model_sha256


def test_a_round_of_the_forgotten_client_alone_contributes_nothing(train):
    run = train(fraction=0.2, rounds=20)
    log = RoundLog(run.folder)
    number = log.rounds_of(["1"])[0]
    run.forget("1", replay=0)
    assert torch.equal(log.checkpoint(number).weights, log.checkpoint(number - 1).weights)


@pytest.mark.parametrize("options", [{}, {"replay": 2}, {"replay": 0}, {"method": "retrain"}])
def test_nothing_of_the_client_and_no_earlier_model_stays_on_disk(train, snapshot, options):
    run = train(log__precision="float32")
    log = RoundLog(run.folder)
    secrets = [log.checkpoint(t).weights[-16:].numpy().tobytes() for t in range(1, 9)]
    secrets += [log.updates(t).whole([1])[0, -16:].numpy().tobytes() for t in range(1, 9)]
    secrets += [repr(log.cohort(t)["1"].loss).encode() for t in range(1, 9)]

    def found():
        return [secret for secret in secrets if any(secret in data for data in snapshot(run.path).values())]

    assert found() == secrets
    run.forget("1", **options)
    assert found() == []


@pytest.mark.parametrize("replay", [0, 2])
def test_subtracting_what_is_stored_leaves_no_trace_of_the_client(train, replay):
    run = train(log__precision="float32")
    run.forget("1", replay=replay)
    log = RoundLog(run.folder)
    for t in range(1, 9):
        step = weighted_mean(log.updates(t).whole([0, 1, 2, 3]), [stats.rows for stats in log.cohort(t).values()])
        assert torch.equal(log.checkpoint(t - 1).weights + step, log.checkpoint(t).weights)


@pytest.mark.parametrize("replay", [0, 2])
def test_the_swept_model_does_not_depend_on_the_forgotten_updates(run, monkeypatch, replay):
    other = fedunlearn.Run(shutil.copytree(run.path, run.path.with_name("other")))
    expected = other.forget("1", replay=replay).model_after
    read, scrambled_files = StoredUpdates._tensors, set()
    rows = dict(RoundLog(run.folder).updates(number).places["1"] for number in range(1, 9))

    def scrambled(self, path):
        tensors = read(self, path)
        scrambled_files.add(path)
        return tensors | (
            {"codes": tensors["codes"].index_fill(0, torch.tensor(rows[path]), 99)} if path in rows else {}
        )

    monkeypatch.setattr(StoredUpdates, "_tensors", scrambled)
    assert run.forget("1", replay=replay).model_after == expected
    assert len(scrambled_files.intersection(rows)) >= 8 - replay


def test_outside_the_window_lmcleaner_is_refused_and_the_default_retrains(train, snapshot):
    run = train(log__window=3)

    def updates_on_disk():
        return sum(len(load_file(path)["codes"]) for path in (run.path / "store").glob("updates-*"))

    assert updates_on_disk() == 3 * 5
    files = snapshot(run.path)
    with pytest.raises(fedunlearn.Refused, match=r"from round 1, and log\.window keeps only rounds 6 to 8"):
        run.forget("1", method="lmcleaner")
    assert snapshot(run.path) == files
    receipt = run.forget("1")
    assert (receipt.method, receipt.model_after) == ("retrain", train(exclude="1").model_sha256)
    assert updates_on_disk() == 3 * 4


def test_inside_the_window_lmcleaner_works(train):
    run = train(data__clients=10, fraction=0.2, log__window=6)
    log = RoundLog(run.folder)
    late = next(client for client in run.status().clients if min(log.rounds_of([client]), default=0) >= log.oldest)
    receipt = run.forget(late)
    assert receipt.method == "lmcleaner" and receipt.model_after != receipt.model_before


def test_a_correction_that_is_not_finite_is_never_published(run, monkeypatch):
    monkeypatch.setattr(secant.Secant, "response", lambda *arguments: lambda v: v * torch.inf)
    before = run.model_sha256
    with pytest.raises(fedunlearn.FedUnlearnError, match="not finite"):
        run.forget("1", replay=0)
    assert (run.model_sha256, run.status().clients["1"], run.verify().ok) == (before, "barred", True)
    assert run.forget("1").guarantee == "exact"


def test_the_same_request_twice_gives_one_receipt(run, snapshot):
    first = run.forget("1")
    files = snapshot(run.path)
    assert run.forget("1") == run.forget(1, method="lmcleaner") == first
    assert snapshot(run.path) == files


def test_waiting_requests_share_one_sweep(run):
    together = fedunlearn.Run(shutil.copytree(run.path, run.path.with_name("other"))).forget(["1", "2"])
    first, second = (run.submit(ForgetRequest(clients=[client])) for client in "12")
    assert run.status().clients["2"] == "barred"
    assert run.wait(first.id).model_after == run.wait(second.id).model_after == together.model_after
    assert run.verify().receipts == 2


def test_a_reply_that_comes_after_the_request_is_ignored(train, tampered, tmp_path):
    def ask_while_training(message, context, call_next):
        if context.node_config["client-id"] == "1":
            assert '"round":1' in wire.text(message.content, "fields")
            fedunlearn.Run(tmp_path / "live").submit(ForgetRequest(clients=["1"]))
        return call_next(message, context)

    run = train(out=tmp_path / "live", engine=tampered(ask_while_training))
    assert run.model_sha256 == train(exclude="1").model_sha256
    assert [(r.state, r.client_rounds) for r in run.status().requests] == [("done", 0)]


def test_the_forgotten_clients_file_is_not_needed(train, client_files):
    folder = client_files("a", "b", "St. Mary's", "=1+1")
    run, reference = train(data__source=folder), train(data__source=folder, exclude="St. Mary's")
    (folder / "St. Mary's.npz").unlink()
    assert run.forget("St. Mary's", method="retrain").model_after == reference.model_sha256
    assert len(list((run.path / "sites").iterdir())) == 3


def test_with_no_site_online_the_erasure_completes_and_is_followed_up(train, client_files, as_deployed):
    run = train(data__source=client_files("a", "b", "c", "d"))
    as_deployed(run)
    with pytest.raises(fedunlearn.Refused, match="needs the sites"):
        run.forget("a", method="retrain")
    first = run.forget("a")
    assert (first.client_rounds, first.details["checked"]) == (0, False)
    assert first.details["note"].startswith("Nothing was run again or checked")
    with run.folder.locked(), LocalBackend(run.folder) as backend:
        Loop(run.folder, backend).serve()
    unchanged, second = run.status().requests
    assert unchanged == first and (second.action, second.refers_to) == ("follow-up", first.id)
    assert second.details["checked"] and second.client_rounds >= 2 and second.model_after == run.model_sha256
    assert run.verify().ok


def test_nothing_is_computed_from_an_altered_file(run):
    path = run.folder.store.checked_path(run.folder.store.get("update-part", "3/0"))
    path.write_bytes(path.read_bytes()[:-1] + b"x")
    before = run.model_sha256
    with pytest.raises(fedunlearn.FedUnlearnError, match=f"{path.name}.*truncated or altered"):
        run.forget("1", replay=2)
    assert run.model_sha256 == before
    assert run.forget("1", method="retrain").state == "done"


def test_a_request_that_meets_an_unexpected_error_fails_and_blocks_no_other(run, monkeypatch):
    monkeypatch.setattr(secant, "fit", lambda *arguments: 1 / 0)
    with pytest.raises(fedunlearn.FedUnlearnError, match="unexpected ZeroDivisionError"):
        run.forget("1", replay=0)
    assert run.forget("1", method="retrain").state == "done"


def test_a_correction_that_blows_up_is_not_published_even_unchecked(run, monkeypatch):
    monkeypatch.setattr(secant.Secant, "response", lambda *arguments: lambda v: 3 * v)
    before = run.model_sha256
    with pytest.raises(fedunlearn.FedUnlearnError, match="blew up"):
        run.forget("1", replay=0)
    assert run.model_sha256 == before


def test_the_doubt_of_unchecked_erasures_adds_up_until_the_command_flags_it(tmp_path, cli):
    run = fedunlearn.train(EXPERIMENT, out=tmp_path / "run")
    guessed = [run.forget(client, replay=0).details["guessed"] for client in "3012"]
    assert guessed == sorted(set(guessed))
    said = cli("forget", run.path, "--client", "4", "--replay", "0")
    assert "does not vouch" in said and "estimate" not in said


def test_a_transformer_trained_with_adam_forgets_for_a_fifth_of_the_work(tmp_path, shared_data):
    settings = {"model.name": "transformer", "local.optimizer": "adam", "local.lr": 0.002, "data.limit": 3000}
    settings |= {"data.source": shared_data / "ag-news-7600.csv", "scenario.name": "backdoor"}
    run = fedunlearn.train(out=tmp_path, settings=settings)
    yardstick = Yardstick(run.folder)
    before, retrained = yardstick.score(run.model()), yardstick.score(yardstick.reference)
    assert run.forget("3").client_work <= 0.2
    after = yardstick.score(run.model())
    assert before.backdoor > retrained.backdoor + 0.2 and abs(after.backdoor - retrained.backdoor) <= 0.03
    assert abs(after.accuracy - retrained.accuracy) <= 0.015


def test_rows_stay_barred_when_their_request_is_refused_after_it_was_accepted(train, monkeypatch):
    run = train()
    row = str(some_rows(run, "1")[0])
    request = run.submit(ForgetRequest(clients=["1"], samples=[row], method="lmcleaner"))
    monkeypatch.setattr(LMCleanerUnlearner, "refusal", lambda *_: "its rounds have left the window.")
    assert (run.wait(request.id).state, run.wait(request.id).outcome) == ("failed", None)
    assert list(run.folder.exclusions().omitted_rows["1"]) == list(request.target.samples)
