"""A client whose data appears after training has begun."""

import pytest

from fedunlearn import Refused
from fedunlearn.storage.rounds import RoundLog
from tests.hospitals import PURGE, Hospitals, patients

LATE = patients("f", shift=500)
"""Far enough from the others to move the scaling, if it had a say in that."""


def grown(home, pooled=False, **settings):
    """Train two rounds, add a client, and train two more."""
    project = Hospitals(home, ids=True, pooled=pooled, rows={name: patients(name) for name in "abc"}, **settings)
    run = project.train(rounds=2)
    project.write(f=LATE)
    return project.train(run.path, rounds=4)


@pytest.mark.parametrize("settings", [{}, {"pooled": True}, {"fraction": 0.7}], ids=str)
def test_it_trains_from_the_next_round_and_retraining_stays_exact(settings, tmp_path):
    run = grown(tmp_path / "all", **settings)
    rounds = RoundLog(run.folder).rounds_of(["f"])
    assert run.status().clients["f"] == "active" and rounds and min(rounds) >= 3
    receipt = run.forget("b", method="retrain")
    assert receipt.guarantee == "exact" and not receipt.qualifications
    assert RoundLog(run.folder).rounds_of(["f"]) == rounds and run.verify().ok
    assert run.model_sha256 == grown(tmp_path / "without", exclude="b", **settings).model_sha256


def test_forgetting_it_gives_the_run_that_it_never_joined(tmp_path):
    run = grown(tmp_path / "all")
    assert run.forget("f", method="retrain").details["from_round"] == 3
    never = Hospitals(tmp_path / "never", ids=True, rows={name: patients(name) for name in "abc"})
    assert run.model_sha256 == never.train(rounds=4).model_sha256


def test_a_file_that_does_not_fit_is_refused_and_changes_nothing(tmp_path, snapshot):
    project = Hospitals(tmp_path / "project")
    run = project.train(rounds=2)
    project.write(f=patients("f", labels=("no", "maybe")))
    before = snapshot(run.path)
    with pytest.raises(Refused, match=r'new client "f" cannot join: .*f\.csv.*"maybe"'):
        project.train(run.path, rounds=3)
    assert snapshot(run.path) == before


def test_forgotten_rows_do_not_come_back_in_a_copy_of_their_file(tmp_path):
    project = Hospitals(tmp_path / "project")
    run = project.train(rounds=2)
    run.forget("a", samples=["3"])
    project.write(backup=project.rows["a"])
    with pytest.raises(Refused, match='"backup" seems to be a copy of "a"'):
        project.train(run.path, rounds=3)


def test_a_forgotten_client_s_file_does_not_join_again(tmp_path):
    project = Hospitals(tmp_path / "project")
    run = project.train(rounds=2)
    run.forget("a")
    project.train(run.path, rounds=3)
    assert run.status().clients["a"] == "forgotten" and not RoundLog(run.folder).rounds_of(["a"])


def test_it_teaches_no_student_whose_slots_are_assigned(tmp_path, caplog):
    project = Hospitals(tmp_path / "project", **PURGE)
    run = project.train()
    before = run.model_sha256
    project.write(f=LATE)
    assert project.train(run.path).model_sha256 == before and "teach no student: f" in caplog.text
    assert run.forget("f").state == "done" and run.model_sha256 == before and run.verify().ok


@pytest.mark.parametrize("place", ["first", "runs/first"])
def test_a_run_folder_among_the_clients_files_is_no_client(place, tmp_path):
    project = Hospitals(tmp_path / "project")
    run = project.train(project.home / "data" / place, rounds=1)
    assert list(project.train(run.path, rounds=2).status().clients) == list("abcde")
