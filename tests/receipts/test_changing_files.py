"""Clients whose files are away, edited or cut: nobody loses its place, and nothing erased comes back."""

import pytest

import fedunlearn
from fedunlearn.data.sources import open_source
from fedunlearn.errors import FedUnlearnError, Refused
from fedunlearn.storage.forget_request import ForgetRequest
from fedunlearn.storage.rounds import RoundLog
from tests.hospitals import PURGE, Hospitals, patients, renamed_wards, respelt_ids, rows_in, shuffled

LAYOUTS = {
    "numbered": {},
    "ids": {"ids": True},
    "pooled": {"pooled": True},
    "pooled ids": {"ids": True, "pooled": True},
}


@pytest.fixture(params=LAYOUTS)
def project(request, tmp_path):
    return Hospitals(tmp_path / "project", **LAYOUTS[request.param])


@pytest.fixture
def files(tmp_path):
    return Hospitals(tmp_path / "project", ids=True)


def test_a_client_that_is_away_during_an_erasure_keeps_its_rounds(project):
    run, wanted, rows = project.train(rounds=10), project.excluding("e", rounds=10), project.rows["c"]
    project.write(c=None)
    receipt = run.forget("e")
    assert receipt.guarantee == "approximate" and 'client "c"' in " ".join(receipt.qualifications)
    assert RoundLog(run.folder).rounds_of(["c"]) == list(range(1, 11))
    project.write(c=rows)
    assert run.forget("e", method="retrain").model_after == wanted.model_sha256


def test_an_erasure_with_a_client_away_is_as_close_to_retraining_as_one_with_all_there(files):
    runs, wanted = (
        [files.train(rounds=10) for _ in range(2)],
        files.excluding("e", rounds=10).predict(files.home / "data/e.csv"),
    )
    before = abs(runs[0].predict(files.home / "data/e.csv") - wanted).mean()
    runs[0].forget("e", replay=3)
    files.write(c=None)
    runs[1].forget("e", replay=3)
    whole, short = (abs(run.predict(files.home / "data/e.csv") - wanted).mean() for run in runs)
    assert short < whole + before / 10


def test_retraining_gives_a_client_the_rounds_that_it_missed_or_says_that_it_did_not(files):
    run, rows = files.train(rounds=3), files.rows["c"]
    files.write(c=None)
    files.train(run.path, rounds=5)
    assert {reply.client for reply in run.status().dropped_replies} == {"c"}
    files.write(c=rows)
    receipt = run.forget("e", method="retrain")
    assert receipt.model_after == files.excluding("e").model_sha256
    assert receipt.qualifications == () and run.status().dropped_replies == []


def test_an_exact_receipt_names_a_client_that_was_absent_and_still_is(files, tampered):
    def fail_late(message, context, call_next):
        late = '"round":5' in message.content["fields"]["json"]
        return 1 / 0 if late and context.node_config["client-id"] == "c" else call_next(message, context)

    run = files.train(engine=tampered(fail_late))
    receipt = fedunlearn.Run(run.path, tampered(fail_late)).forget("e", method="retrain")
    assert receipt.guarantee == "exact" and 'without client "c"' in " ".join(receipt.qualifications)


def test_rounds_that_a_suppressed_client_sat_out_are_its_own_again_after_a_restore(files):
    run = files.train(rounds=3)
    suppression = run.forget("c", method="fedup")
    files.train(run.path, rounds=5).restore(suppression.id)
    assert run.forget("e", method="retrain").model_after == files.excluding("e").model_sha256


@pytest.mark.parametrize("fraction", [1.0, 0.4])
def test_retraining_on_an_edited_file_equals_a_fresh_run_on_it_and_says_so(project, fraction):
    run = project.train(fraction=fraction, rounds=8)
    log = RoundLog(run.folder)
    edited = max(log.cohort(1), key=lambda client: log.rounds_of([client])[-1])
    late = max(set(project.rows) - {edited}, key=lambda client: log.rounds_of([client])[:1])
    project.write(**{edited: renamed_wards(project.rows[edited])})
    receipt = run.forget(late, method="retrain")
    assert receipt.model_after == project.excluding(late, fraction=fraction, rounds=8).model_sha256
    assert f'Client "{edited}" worked with its file as it is now' in " ".join(receipt.qualifications)


@pytest.mark.parametrize("edit", [respelt_ids, shuffled])
def test_respelt_ids_and_sorted_rows_change_nothing(project, edit):
    run, wanted = project.train(), project.excluding("e")
    project.write(b=edit(project.rows["b"]))
    receipt = run.forget("e", method="retrain")
    assert receipt.model_after == wanted.model_sha256 and receipt.qualifications == ()


@pytest.mark.parametrize(
    "damage", [lambda rows: rows[:25], lambda rows: patients("someone else")], ids=["cut", "swapped"]
)
def test_lost_rows_stop_a_retrain_and_leave_a_correction_its_logged_updates(project, damage, snapshot):
    run = project.train()
    count, before = rows_in(run, "b", 5), snapshot(run.path)
    project.write(b=damage(project.rows["b"]))
    with pytest.raises(Refused, match=r'client "b": \d+ of the rows that it trained on'):
        run.forget("e", method="retrain")
    assert snapshot(run.path) == before
    assert run.forget("e").details["absent"] == ["b"] and rows_in(run, "b", 5) == count


def test_lost_rows_can_be_gone_without_once_that_is_asked_for(files):
    run = files.train()
    files.write(b=files.rows["b"][:25])
    receipt = files.train(run.path, data__unmatched_rows="accept").forget("e", method="retrain")
    assert receipt.model_after == files.excluding("e").model_sha256 and "missing" in " ".join(receipt.qualifications)


def test_a_teacher_that_lost_rows_is_not_retrained_without_them(tmp_path):
    project = Hospitals(tmp_path / "project", ids=True, **PURGE)
    run = project.train()
    project.write(b=project.rows["b"][:25])
    with pytest.raises(Refused, match="no longer in its file"):
        run.forget("e", method="retrain")


def test_rows_that_go_once_a_request_is_accepted_fail_it_and_change_nothing(files):
    run = files.train()
    request, before = run.submit(ForgetRequest(clients=["e"], method="retrain")), run.model_sha256
    files.write(b=files.rows["b"][:25])
    assert "no longer in its file" in run.wait(request.id).error and run.model_sha256 == before


@pytest.mark.parametrize("edit", [renamed_wards, respelt_ids, shuffled])
@pytest.mark.parametrize("method", ["lmcleaner", "retrain"])
def test_erased_rows_stay_out_after_a_harmless_edit(project, edit, method):
    run = project.train(data__test_share=0)
    run.forget("b", samples=project.names("b", range(15)), method=method)
    project.write(b=edit(project.rows["b"]))
    assert rows_in(project.train(run.path, data__test_share=0, rounds=6), "b", 6) == 25


def test_training_stops_where_erased_rows_might_come_back(project, snapshot):
    run = project.train()
    run.forget("b", samples=project.names("b", range(15)))
    project.write(b=shuffled(respelt_ids(renamed_wards(project.rows["b"]))))
    before = snapshot(run.path)
    with pytest.raises(Refused, match='client "b": its file has new or edited rows'):
        project.train(run.path, rounds=6)
    assert snapshot(run.path) == before


def test_the_leaver_s_rows_can_be_deleted_first(project):
    run, wanted = project.train(), project.excluding("b", rounds=7)
    project.write(b=None)
    assert run.forget("b", method="retrain").model_after == project.train().model_sha256
    assert project.train(run.path, rounds=7).model_sha256 == wanted.model_sha256


def test_rows_that_were_held_out_or_already_deleted_block_no_request(project):
    first, second = project.names("b", range(20)), project.names("b", [25, 39])
    run, wanted = project.train(), project.excluding(rows={"b": first + second})
    project.write(b=project.rows["b"][20:])
    run.forget("b", samples=first)
    assert run.forget("b", samples=second, method="retrain").model_after == wanted.model_sha256


def test_a_test_row_of_a_split_source_blocks_no_request(run):
    source = open_source(run.folder.settings)
    own, test = source.client_data("1", run.folder.config.data).train.ids[0], source.test(run.folder.config.data).ids[0]
    assert run.forget("1", samples=[own, test]).state == "done"


def test_a_row_deleted_before_its_client_was_ever_picked_blocks_no_request(files):
    run = files.train(fraction=0.2, rounds=1)
    idle = next(client for client in files.rows if not RoundLog(run.folder).rounds_of([client]))
    files.write(**{idle: files.rows[idle][1:]})
    assert run.forget(idle, samples=files.names(idle, [0])).state == "done"


def test_the_owner_of_erased_rows_must_answer_for_itself(files, tampered):
    def fail_to_train(message, context, call_next):
        silent = context.node_config["client-id"] == "b" and message.metadata.message_type == "train"
        return 1 / 0 if silent else call_next(message, context)

    run = fedunlearn.Run(files.train().path, tampered(fail_to_train))
    before = run.model_sha256
    with pytest.raises(FedUnlearnError, match='needs client "b"'):
        run.forget("b", samples=files.names("b", range(5)))
    assert run.model_sha256 == before
