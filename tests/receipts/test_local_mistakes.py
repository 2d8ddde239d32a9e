"""A mistake on this machine never makes an erasure, and a project can be moved or copied."""

import shutil

import pytest

import fedunlearn
from fedunlearn.storage.forget_request import ForgetRequest
from tests.hospitals import PURGE, Hospitals, patients

MISTAKES = {
    "the data has moved": (lambda home: (home / "data").rename(home / "elsewhere"), "data cannot be read"),
    "most files are gone": (lambda home: [(home / f"data/{c}.csv").unlink() for c in "abc"], "has no file"),
    "the model's file is gone": (lambda home: (home / "model.py").unlink(), 'cannot load "model:build"'),
    "the model has changed": (
        lambda home: (home / "model.py").write_text((home / "model.py").read_text().replace("6", "16")),
        "no longer builds",
    ),
    "the row key is gone": (
        lambda home: [(home / "runs/0/row-key").unlink(), *(f.touch() for f in (home / "data").iterdir())],
        "row key",
    ),
}


@pytest.fixture
def project(tmp_path):
    return Hospitals(tmp_path / "project")


@pytest.mark.parametrize(("mistake", "cause"), MISTAKES.values(), ids=MISTAKES)
def test_the_command_exits_with_2_and_changes_nothing(project, cli, snapshot, mistake, cause):
    run = project.train()
    mistake(project.home)
    before = snapshot(run.path)
    assert cause in cli("forget", run.path, "--client", "e", code=2)
    assert snapshot(run.path) == before


def test_training_on_without_the_data_is_refused_and_the_log_alone_can_still_be_asked_for(project, snapshot):
    run = project.train()
    (project.home / "data").rename(project.home / "elsewhere")
    before = snapshot(run.path)
    with pytest.raises(fedunlearn.Refused, match=r"--set data\.source"):
        fedunlearn.train(out=run.path, settings={"rounds": 6})
    assert snapshot(run.path) == before and run.forget("e", replay=0).state == "done"


def test_clients_that_fail_are_not_taken_for_offline(project, tampered):
    run = fedunlearn.Run(project.train().path, tampered(lambda message, context, call_next: 1 / 0))
    before = run.model_sha256
    assert "too few clients answered" in run.wait(run.submit(ForgetRequest(clients=["e"])).id).error
    assert run.model_sha256 == before


@pytest.mark.parametrize("options", [{}, {"pooled": True}, PURGE], ids=["files", "pooled", "purge"])
def test_a_project_that_is_moved_whole_goes_on(tmp_path, options):
    project = Hospitals(tmp_path / "project", **options)
    wanted = project.excluding("de", rows={"a": project.names("a", [1])}).model_sha256
    name = project.excluding(rows={"a": project.names("a", [1])}).path.name
    for client, place in {"e": tmp_path / "moved", "d": tmp_path / "deeper" / "again"}.items():
        place.parent.mkdir(exist_ok=True)
        project.move(place)
        run = fedunlearn.Run(place / "runs" / name)
        run.forget(client, method="retrain")
    assert run.model_sha256 == wanted == fedunlearn.train(out=run.path).model_sha256 and run.verify().ok


def test_a_copy_of_a_project_reads_its_own_files_and_a_copy_of_a_run_reads_the_project_s(project, tmp_path):
    run, wanted = project.train(), project.excluding("e").model_sha256
    whole = fedunlearn.Run(shutil.copytree(project.home, tmp_path / "copy") / "runs/0")
    alone = fedunlearn.Run(shutil.copytree(run.path, tmp_path / "backup"))
    assert alone.forget("e", method="retrain").model_after == wanted
    project.write(b=patients("someone else"))
    assert whole.forget("e", method="retrain").model_after == wanted


def test_a_run_can_be_pointed_at_its_data_s_new_place_but_not_at_other_data(project, tmp_path, cli, snapshot):
    run, wanted = project.train(), project.excluding("e").model_sha256
    other = project.twin(**{name: patients(f"other {name}") for name in "abcde"})
    place, before = (project.home / "data").rename(tmp_path / "archive"), snapshot(run.path)
    with pytest.raises(fedunlearn.Refused, match="no client can train"):
        fedunlearn.train(out=run.path, settings={"data.source": other.home / "data"})
    assert snapshot(run.path) == before
    cli("train", "--out", run.path, "--set", f"data.source={place}")
    assert run.forget("e", method="retrain").model_after == wanted and run.verify().ok
