"""Forgetting leaves the very bytes, served and on disk, of a run that never had the target."""

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import fedunlearn
from fedunlearn.storage.forget_request import ForgetRequest
from fedunlearn.strategies.purge.student import StudentJob

CLIENTS = st.sampled_from("012345")  # "6" stays, so that there is always a model
ROWS = st.lists(st.integers(0, 999), min_size=1, max_size=4)
REQUESTS = st.lists(
    st.tuples(st.just("client"), CLIENTS, st.just([]))
    | st.tuples(st.just("rows"), CLIENTS, ROWS)
    | st.tuples(st.just("transfer"), st.just("transfer"), ROWS),
    min_size=1,
    max_size=5,
)


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(REQUESTS, st.booleans())
@example([("client", "0", []), ("client", "1", []), ("client", "2", [])], False)
@example([("client", "0", []), ("rows", "1", [3]), ("transfer", "transfer", [1, 2, 3, 4])], False)
@example([("client", "2", []), ("client", "4", []), ("rows", "0", [0]), ("rows", "0", [0, 9])], True)
@example([("rows", "0", list(range(999))), ("client", "1", [])], False)
def test_any_sequence_of_requests_equals_never_having_had_the_data(
    copy, ids, without, tensors_on_disk, requests, together
):
    run, clients, rows, transfer_rows = copy(), set(), {}, set()
    before = run.model_sha256
    for kind, owner, picks in requests:
        named = {ids[owner][pick % len(ids[owner])] for pick in picks}
        if kind == "client":
            clients.add(owner)
            ask = ForgetRequest(clients=[owner])
        elif kind == "rows":
            rows[owner] = rows.get(owner, set()) | named
            ask = ForgetRequest(clients=[owner], samples=named)
        else:
            transfer_rows |= named
            ask = ForgetRequest(transfer_rows=named)
        request = run.submit(ask)
        if not together:
            run.wait(request.id)
    receipts = [run.wait(request.id) for request in run.status().requests]
    fresh = without(clients, rows, transfer_rows)
    assert {(r.state, r.method, r.guarantee) for r in receipts} == {("done", "purge", "exact")}
    assert before != run.model_sha256 == fresh.model_sha256
    assert tensors_on_disk(run) == tensors_on_disk(fresh)
    assert run.verify().ok


@pytest.mark.parametrize(
    "changes",
    [
        {"purge__labels": "every-teacher"},
        {"purge__labels": "one-teacher"},
        {"purge__corrections": False, "purge__teacher_models": "cnn, 1=mlp", "purge__shift": 0.2, "seed": 0},
    ],
    ids=["every teacher", "one teacher", "plain, with teachers of several kinds"],
)
def test_the_baselines_and_other_teachers_are_exact_too(purge, copy, ids, without, tensors_on_disk, changes):
    run = purge(**changes)
    assert run.model_sha256 != copy().model_sha256
    run.forget("0")
    run.forget("1", samples=ids["1"][:3])
    run.forget(transfer_rows=ids["transfer"][:2])
    fresh = without("0", {"1": ids["1"][:3]}, ids["transfer"][:2], **changes)
    assert run.model_sha256 == fresh.model_sha256 and tensors_on_disk(run) == tensors_on_disk(fresh)


def test_a_class_is_retrained_away_and_gets_no_probability(copy, without, tensors_on_disk):
    run, x = copy(), np.random.default_rng(0).random((20, 1, 8, 8), np.float32)
    assert run.predict(x)[:, 3].min() > 1e-4
    with pytest.raises(fedunlearn.Refused, match="--method retrain"):
        run.forget(label=3, method="purge")
    receipt, fresh = run.forget(label=3), without(exclude_classes="3")
    assert (receipt.method, receipt.guarantee, receipt.model_after) == ("retrain", "exact", fresh.model_sha256)
    assert tensors_on_disk(run) == tensors_on_disk(fresh) and run.predict(x)[:, 3].max() == 0


def test_retrain_does_all_the_work_for_the_same_bytes(copy, ids):
    slow, fast = copy(), copy()
    for target in ({"client": "4"}, {"client": "1", "samples": ids["1"][:2]}, {"transfer_rows": ids["transfer"][0]}):
        retrained, purged = slow.forget(**target, method="retrain"), fast.forget(**target)
        assert retrained.model_after == purged.model_after
        assert retrained.details["passes"] == retrained.details["passes_for_every_student"] > purged.details["passes"]


@pytest.fixture
def lessons(monkeypatch):
    """Each student and slice that is trained from here on."""
    given, real = [], StudentJob.__call__

    def record(lesson):
        given.extend((lesson.student, number) for number in lesson.slices)
        return real(lesson)

    monkeypatch.setattr(StudentJob, "__call__", record)
    return given


@pytest.mark.parametrize(("earlier", "client", "first"), [("", "2", 4), ("", "1", 2), ("", "0", 0), ("0", "1", 0)])
def test_only_the_slices_that_a_client_labelled_are_retrained_with_nobody_online(
    copy, offline, lessons, earlier, client, first
):
    run = copy(offline(*"0123456"))
    for gone in earlier:
        run.forget(gone)
    lessons.clear()
    planned, receipt = run.forget(client, dry_run=True), run.forget(client)
    assert lessons == [(0, number) for number in range(first, 6)]
    assert planned.details == receipt.details and receipt.details["slices_retrained"] == {"0": f"{6 - first} of 6"}
    assert receipt.client_rounds == 0


def test_a_dry_run_changes_nothing_and_gives_the_real_work(copy, ids, snapshot):
    run = copy()
    for target in ({"client": "4", "samples": ids["4"][:5]}, {"transfer_rows": ids["transfer"][:2]}, {"label": 1}):
        before = snapshot(run.path)
        planned = run.forget(**target, dry_run=True)
        assert snapshot(run.path) == before
        assert planned.details == run.forget(**target).details and planned.details["passes"] > 0


def test_requests_that_wait_together_retrain_each_student_once(copy, ids, lessons):
    run = copy()
    asks = [
        ForgetRequest(clients=["2"]),
        ForgetRequest(clients=["4"], samples=ids["4"][:2]),
        ForgetRequest(clients=["1"], samples=ids["1"][:2]),
    ]
    run.wait([run.submit(ask) for ask in asks][-1].id)
    assert lessons == [(0, 2), (0, 3), (0, 4), (0, 5), (1, 2), (1, 3)]


def test_the_student_is_out_of_the_served_model_while_it_retrains(copy, without, monkeypatch):
    run, seen, real = copy(), [], StudentJob.__call__
    rest = without("012").model_sha256

    def look(lesson):
        status = fedunlearn.Run(run.path).status()
        seen.append((status.details["students_served"], status.model_sha256))
        return real(lesson)

    monkeypatch.setattr(StudentJob, "__call__", look)
    run.forget("1")
    assert seen == [([1, 2], rest)] * 4
    assert run.status().details == {
        "student_of": {"0": 0, "2": 0, "3": 1, "4": 1, "5": 2, "6": 2},
        "students_served": [0, 1, 2],
    }
