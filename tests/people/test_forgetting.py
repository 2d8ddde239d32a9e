"""One request forgets a person at every hospital, and leaves no id behind."""

import json
import logging
import shutil
from contextlib import nullcontext

import pytest

import fedunlearn
from fedunlearn import FedUnlearnError, NotFound, Refused
from fedunlearn.core.state_dicts import sha256
from fedunlearn.simulations.audit.retraining import Retrainer
from fedunlearn.simulations.audit.splits import EvalSplits
from fedunlearn.storage.forget_request import ForgetRequest
from fedunlearn.strategies.admission import Admission
from tests.hospitals import PURGE, files_with, rows_in
from tests.nodes import Tampered
from tests.visits import PATIENT, VISITS, visits, with_the_patient


def held(found):
    return {client: own.rows for client, own in found.clients.items()}


@pytest.mark.parametrize(
    ("method", "form"),
    [("retrain", {}), (None, {"ids": True, "pooled": True}), (None, PURGE), ("retrain", PURGE | {"ids": True})],
    ids=["retrain", "default", "purge", "purge afresh"],
)
def test_the_bytes_are_those_of_never_having_had_the_patient_whatever_the_rows_said(clinics, method, form, caplog):
    caplog.set_level(logging.DEBUG)
    project, other = clinics(**form), clinics("other", rows=with_the_patient(said="other"), **form)
    run, twin = project.train(), other.train()
    assert run.model_sha256 != twin.model_sha256
    receipt = run.forget(subject=PATIENT, method=method, reference="DSR-7")
    assert (receipt.guarantee, receipt.reference, held(receipt.found)) == ("exact", "DSR-7", VISITS)
    fresh = project.without(PATIENT)
    assert receipt.model_after == twin.forget(subject=PATIENT, method=method).model_after == fresh.model_sha256
    run.certificate(receipt.id, run.path / "certificate.html")
    assert files_with("480217", project.home / "runs") == [] and "480217" not in caplog.text and run.verify().ok


def test_no_message_to_a_site_holds_a_persons_id_or_a_record_id(clinics, tampered):
    sent, project = [], clinics(ids=True)

    def spy(message, context, call_next):
        sent.append(repr([dict(record) for record in message.content.config_records.values()]))
        return call_next(message, context)

    run = fedunlearn.Run(project.train().path, tampered(spy))
    run.forget(subject=PATIENT)
    receipt = run.forget("b", samples=["b-p11"])
    assert "subject:" in sent[-1] and not any("480217" in text or "b-p11" in text for text in sent)
    assert files_with("b-p11", run.path) == [] and "not people" in " ".join(receipt.qualifications)
    assert run.forget("b", samples=receipt.target.samples).id == receipt.id
    with pytest.raises(NotFound, match='no row "b-p99"'):
        run.forget("b", samples=["b-p1", "b-p99"])


def test_the_patient_stays_out_at_a_hospital_that_gets_their_rows_later_and_at_a_new_one(clinics):
    project = clinics()
    run = project.train(rounds=3)
    before, later = rows_in(run, "b", 3), visits("later", 4, PATIENT.lower())
    receipt = run.forget(subject=PATIENT)
    project.delete(PATIENT)
    project.admit(a=visits("new", 2, "somebody"), b=later, f=[*visits("f"), *later])
    project.train(run.path, rounds=5)
    assert rows_in(run, "b", 5) == before and rows_in(run, "a", 5) == rows_in(run, "a", 3) + 2
    found = run.locate(subject=PATIENT)
    assert found.clients["f"].rows == 4 and not found.clients["f"].trained_rows and len(found.versions) == 3
    assert run.forget(subject=f" {PATIENT.lower()}").id == receipt.id
    again = run.forget(subject=PATIENT, reference="a second ticket")
    assert (again.outcome, again.reference) == ("covered", "a second ticket")


def test_rows_that_a_hospital_deleted_before_the_request_are_still_found(clinics):
    project = clinics()
    run, fresh = project.train(rounds=3), project.without(PATIENT, rounds=5)
    project.delete(PATIENT)
    project.train(run.path, rounds=5)
    receipt = run.forget(subject=PATIENT)
    assert receipt.found.clients["a"].last_round == 3 and receipt.model_after == fresh.model_sha256


def test_two_people_whose_rows_say_the_same_are_kept_apart_when_the_file_is_sorted(clinics):
    project = clinics(data__test_share=0)
    project.admit(a=[["", *row[1:-1], "a twin"] for row in project.rows["a"] if row[-1] == PATIENT])
    run, fresh = project.train(), project.without(PATIENT)
    project.write(a=project.rows["a"][::-1])
    receipt = run.forget(subject=PATIENT)
    assert held(receipt.found) == VISITS and receipt.model_after == fresh.model_sha256


@pytest.mark.parametrize("method", [None, "retrain"])
def test_someone_admitted_late_costs_their_own_rounds_and_is_exact(clinics, method):
    project = clinics(rows=with_the_patient("abcdefghij"), data__test_share=0)
    run, clean = project.train(rounds=17), project.train(rounds=20)
    project.admit(b=visits("late", 3, "late"))
    assert project.train(run.path, rounds=20).model_sha256 != clean.model_sha256
    receipt = run.forget(subject="late", method=method)
    assert (receipt.guarantee, receipt.client_rounds, receipt.first_round) == ("exact", 3, 18)
    assert receipt.client_work == pytest.approx(0.15, abs=0.01) and receipt.model_after == clean.model_sha256


def test_a_correction_asks_each_hospital_only_from_the_round_in_which_it_got_the_rows(clinics, tampered):
    project, asked = clinics(rows=with_the_patient("abcdefghijkl"), data__test_share=0), []

    def spy(message, context, call_next):
        if message.metadata.message_type == "train":
            asked.append((context.node_config["client-id"], json.loads(message.content["fields"]["json"])["round"]))
        return call_next(message, context)

    path = project.train(rounds=4).path
    for rounds, name in ((14, "b"), (20, "e")):
        project.admit(**{name: visits(f"late {name}", 3, "late")})
        project.train(path, rounds=rounds)
    run = fedunlearn.Run(path, tampered(spy))
    receipt = run.forget(subject="late", effort=0.25)
    b, e = ({number for client, number in asked if client == name} for name in "be")
    assert receipt.guarantee == "approximate" and min(number for _, number in asked) == 5
    assert b == set(range(5, 21)) and e >= set(range(15, 21)) and len(e) <= 8 and receipt.client_work <= 0.25
    assert [rows_in(run, name, 20) for name in "be"] == [40, 40]

    project.admit(f=visits("later", 2, "later"), g=visits("unseen", 2, "later too"))
    corrected = shutil.copytree(path, path.with_name("without"))
    project.train(path, rounds=22)
    receipt = run.forget(subject=["later", "later too"])
    project.delete("later"), project.delete("later too")
    assert (receipt.guarantee, receipt.client_rounds) == ("exact", 2) and "earlier erasure" in receipt.qualifications[0]
    assert receipt.model_after == project.train(corrected, rounds=22).model_sha256


@pytest.mark.parametrize("form", [{}, PURGE], ids=["lmcleaner", "purge"])
def test_someone_never_trained_on_gets_a_receipt_that_says_so(clinics, form):
    project = clinics(**form)
    run = project.train()
    project.admit(b=visits("new", 2, "just admitted"))
    holdings = {n: run.locate(subject=f"e-person{n}").clients["e"] for n in range(12)}
    assert {own.trained_rows for own in holdings.values()} == {0, 2}, "a person is held out whole, or not at all"
    tested = next(f"e-person{n}" for n, own in holdings.items() if not own.trained_rows)
    for person, rows in (("just admitted", {"b": 2}), (tested, {"e": 2}), ("nobody", {})):
        receipt = run.forget(subject=person)
        assert (receipt.outcome, receipt.guarantee, held(receipt.found)) == ("never-trained-on", "exact", rows)
        assert receipt.model_after == receipt.model_before and not receipt.client_work
        assert bool(receipt.found.nowhere) == ("how the id is spelt" in " ".join(receipt.qualifications)) == (not rows)
    assert not any(version.withdraw for version in run.history().versions)


def test_the_request_waits_for_a_hospital_that_is_offline_while_the_patient_is_barred(clinics, as_deployed):
    project = clinics()
    run, fresh = project.train(), project.without(PATIENT)
    as_deployed(run)

    def connect(*away):
        backend = Tampered(run.folder, lambda message, context, call_next: call_next(message, context))
        backend.online = lambda: set("abcde").difference(away)
        run._connect = lambda: nullcontext(backend)

    connect("c")
    request = run.wait(Admission(run.folder).submit(ForgetRequest(subjects=[PATIENT]), "me").id)
    assert (request.state, request.model_after) == ("queued", None) and 'client "c"' in request.waits_for
    assert all(own.rows == request.target.subjects for own in run.folder.exclusions().omissions("abcde").values())
    with pytest.raises(Refused, match="nothing to certify"):
        run.certificate(request.id)
    connect()
    assert run.wait(request.id).model_after == fresh.model_sha256


def test_a_suppression_of_a_person_can_be_lifted_and_an_erasure_ends_it(clinics):
    project = clinics(fedup__epsilon=50, fedup__budget=1000)
    run = project.train()
    receipt = run.forget(subject=PATIENT, method="fedup")
    assert receipt.guarantee == "suppressed" and receipt.model_after != receipt.model_before
    assert {release.key for release in run.folder.store.all("centroids") if release.notes["aside"]} == VISITS.keys()
    assert "not erased" in run.certificate(receipt.id)
    assert run.restore(receipt.id).model_after == receipt.model_before
    assert "no longer holds" in run.certificate(receipt.id)
    run.forget(subject=PATIENT, method="fedup")
    assert run.forget(subject=PATIENT).model_after == project.without(PATIENT).model_sha256


def test_a_persons_rows_in_the_servers_transfer_set_go_too(clinics):
    project = clinics(**PURGE)
    (project.home / "transfer.csv").write_text(project._text([*visits("transfer", 60), *visits("t", 2, "elsewhere")]))
    run = project.train()
    receipt = run.forget(subject="elsewhere")
    assert (receipt.found.transfer_rows, receipt.outcome, receipt.client_work) == (2, None, 0)
    assert receipt.model_before != receipt.model_after == project.without("elsewhere").model_sha256


def test_a_source_that_is_split_at_random_keeps_a_person_on_one_side_and_forgets_them(clinics):
    project = clinics(pooled=True, data__partition="iid", data__clients=4, data__ignore="site")
    run = project.train()
    people = [f"b-person{number}" for number in range(12)]
    rows = [held(run.locate(subject=person)).values() for person in people]
    assert set(map(sum, rows)) == {0, 2}
    assert run.forget(subject=people).model_after == project.without(*people).model_sha256
    assert len(EvalSplits(run.folder, [run.status().requests[0].target]).forgotten) == sum(map(sum, rows))


def test_what_cannot_be_done_for_a_person_is_refused_and_changes_nothing(clinics, run, snapshot, monkeypatch):
    with pytest.raises(Refused, match=r"without data\.subject-column"):
        run.forget(subject="7")
    project = clinics()
    run = project.train()
    before = snapshot(run.path)
    for options, cause in (
        ({"reference": f"ticket for {PATIENT.lower()}"}, "holds the person's id"),
        ({"client": "a"}, "one thing"),
        ({"subject": " "}, "blank"),
        ({"subject": f"subject:{'0' * 32}"}, "another run's"),
    ):
        with pytest.raises(Refused, match=cause):
            run.forget(**{"subject": PATIENT} | options)
    assert held(run.forget(subject=PATIENT, dry_run=True).found) == VISITS
    (project.home / "data" / "e.csv").rename(project.home / "e.csv")
    with pytest.raises(Refused, match='cannot ask client "e"'):
        run.forget(subject=PATIENT)
    assert snapshot(run.path) == before

    (project.home / "e.csv").rename(project.home / "data" / "e.csv")
    run.forget(subject=PATIENT)
    key = (run.path / "id-key").rename(project.home / "kept elsewhere")
    with pytest.raises(FedUnlearnError, match="FEDUNLEARN_ID_KEY"):
        project.train(run.path, rounds=6)
    (run.path / "id-key").write_text("0" * 64)
    with pytest.raises(FedUnlearnError, match="not the id key"):
        project.train(run.path, rounds=6)
    (run.path / "id-key").unlink()
    monkeypatch.setenv("FEDUNLEARN_ID_KEY", str(key))
    assert project.train(run.path, rounds=6).model_sha256 == project.without(PATIENT, rounds=6).model_sha256


def test_an_audit_retrains_with_each_patient_and_hospital_from_the_round_in_which_they_came(clinics):
    project = clinics(fraction=0.6)
    run = project.train(rounds=2)
    project.admit(b=visits("late", 6, "late"), f=visits("f"))
    project.train(run.path, rounds=5)
    target = run.forget(subject=PATIENT, method="retrain").target
    assert sha256(Retrainer(run.folder).train([target]).state_dict()) == run.model_sha256


def test_people_whose_requests_wait_together_share_one_sweep_and_each_get_their_own_receipt(clinics):
    project = clinics(data__test_share=0)
    run, people = project.train(), [PATIENT, "b-person1", "nobody"]
    queued = [run.submit(ForgetRequest(subjects=[person])) for person in people]
    receipts = [run.wait(request.id) for request in queued]
    assert [held(receipt.found) for receipt in receipts] == [VISITS, {"b": 2}, {}]
    assert [receipt.outcome for receipt in receipts] == [None, None, "never-trained-on"]
    assert {receipt.model_after for receipt in receipts} == {project.without(*people).model_sha256}


def test_a_site_whose_index_comes_from_a_backup_is_not_believed_about_when_rows_came(clinics):
    project = clinics(data__test_share=0)
    run = project.train(rounds=2)
    backup, clean = shutil.copytree(run.path / "sites", project.home / "backup"), project.train(rounds=4)
    project.admit(b=visits("late", 2, "late"))
    project.train(run.path, rounds=4)
    shutil.copytree(backup, run.path / "sites", dirs_exist_ok=True)
    receipt = run.forget(subject="late")
    assert (receipt.first_round, receipt.model_after) == (3, clean.model_sha256)
