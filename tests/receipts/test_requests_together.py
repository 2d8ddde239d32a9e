"""Requests that wait together, repeat or overlap leave each other as they were."""

import numpy as np
import pytest

import fedunlearn
from fedunlearn.storage.forget_request import ForgetRequest
from fedunlearn.storage.rounds import RoundLog
from tests.hospitals import Hospitals, patients

HOLDS = {
    "a client": {"clients": ["d"]},
    "rows": {"clients": ["d"], "samples": list(map(str, range(10)))},
    "a class": {"label": "mid", "method": "retrain"},
}


@pytest.fixture
def project(tmp_path):
    return Hospitals(tmp_path / "project", rows={name: patients(name, 40, ("no", "yes", "mid")) for name in "abcde"})


@pytest.fixture
def run(project):
    return project.train()


@pytest.mark.parametrize("hold", HOLDS.values(), ids=HOLDS)
@pytest.mark.parametrize("method", ["lmcleaner", "retrain"])
def test_a_hold_that_waited_behind_another_request_can_be_undone(project, run, hold, method):
    alone = project.train().forget("e", method=method)
    first, held = run.submit(ForgetRequest(clients=["e"], method=method)), run.submit(ForgetRequest(**hold, hold=True))
    assert run.wait(held.id).model_after != run.wait(first.id).model_after
    restored = run.restore(held.id)
    assert RoundLog(run.folder).cohort(5)["d"].rows == RoundLog(project.train().folder).cohort(5)["d"].rows
    assert method == "lmcleaner" or restored.model_after == alone.model_after


def test_a_hold_that_fails_bars_nobody(project, run):
    held, rows = run.submit(ForgetRequest(clients=["e"], method="retrain", hold=True)), project.rows["c"]
    project.write(c=None)
    assert run.wait(held.id).state == "failed" and set(run.status().clients.values()) == {"active"}
    project.write(c=rows)
    assert project.train(run.path, rounds=6).model_sha256 == project.train(rounds=6).model_sha256


def test_a_suppression_and_a_hold_each_end_without_the_other(project, run):
    rows, first = project.home / "transfer.csv", run.model_sha256
    earlier, held = run.forget(label="yes"), run.forget("e", hold=True)
    later = run.forget(label="mid")
    run.restore(earlier.id)
    run.restore(held.id)
    assert run.status().clients["e"] == "active" and run.status().details["hidden_classes"] == ["mid"]
    assert np.array_equal(run.predict(rows).any(0), [False, True, True]) and run.verify().ok
    assert run.restore(later.id).model_after == first


def test_a_client_suppressed_during_a_hold_has_its_filter_after_the_restore(run):
    held, suppression = run.forget("e", hold=True), run.forget("d", method="fedup")
    run.restore(held.id)
    assert run.status().details["suppressions"] == {suppression.id: "live"}


@pytest.mark.parametrize("options", [{"client": "d", "hold": True}, {"client": "e", "method": "fedup"}])
def test_a_reversible_request_that_cannot_stand_beside_a_hold_is_refused(run, options):
    held = run.forget("e", hold=True)
    with pytest.raises(fedunlearn.Refused, match="Commit or restore it first"):
        run.forget(**options)
    assert run.restore(held.id).model_after == held.model_before


def test_an_erasure_says_beforehand_and_in_its_receipt_that_it_commits_a_hold(run, cli):
    held = run.forget("e", hold=True)
    assert f"commits request {held.id}" in run.forget("d", dry_run=True).qualifications[0]
    assert f"commits request {held.id}" in cli("forget", run.path, "--client", "d")


def test_a_request_that_others_have_covered_gets_its_own_receipt_and_the_weakest_guarantee(run):
    parts = [run.forget("a", samples=[1], method="retrain"), run.forget("a", samples=[2], replay=1)]
    both = run.forget("a", samples=[1, 2])
    assert (len(both.target.samples), both.guarantee, both.client_rounds) == (2, "approximate", 0)
    assert set(both.details["covered_by"]) == {part.id for part in parts} and both.model_after == both.model_before
    assert run.forget("a", samples=[1, 2]) == both
    assert run.forget("a", samples=[1, 2], method="retrain").client_rounds == 5


def test_part_of_an_erased_target_gets_a_receipt_for_that_part(run):
    joint = run.forget(["d", "e"])
    for receipt in (run.forget("e"), run.forget("e", samples=[3]), run.forget("d", method="fedup")):
        assert receipt.details["covered_by"] == [joint.id] and len(receipt.target.clients) == 1
    assert set(run.status().clients.values()) == {"active", "forgotten"} and run.verify().ok


def test_overlapping_suppressions_are_restored_one_by_one(run):
    both = run.forget(["d", "e"], method="fedup")
    assert run.forget("e", method="fedup").id != both.id
    run.restore(both.id)
    assert (run.status().clients["d"], run.status().clients["e"]) == ("active", "suppressed")


def test_a_repeat_that_asks_for_more_gets_more(project, run):
    assert run.forget("e", replay=0).client_rounds == 0
    assert run.forget("e", replay=2).client_rounds >= 2
    receipt = run.forget("e", epsilon=1.0)
    assert (receipt.epsilon, receipt.guarantee) == (1.0, "exact")
    assert receipt.model_after == project.excluding("e").model_sha256


def test_what_is_erased_for_good_cannot_be_put_on_hold(run):
    run.forget("e")
    with pytest.raises(fedunlearn.Refused, match="nothing to put on hold"):
        run.forget("e", hold=True)


def test_rows_may_be_asked_for_while_their_client_s_erasure_waits(run):
    client, rows = run.submit(ForgetRequest(clients=["e"])), run.submit(ForgetRequest(clients=["e"], samples=["1"]))
    assert run.wait(rows.id).details["covered_by"] == [client.id]


def test_a_receipt_says_when_its_model_also_lacks_what_a_waiting_request_names(run):
    first, second = run.submit(ForgetRequest(clients=["e"], method="retrain")), run.submit(ForgetRequest(clients=["d"]))
    assert second.id in " ".join(run.wait(first.id).qualifications)
