"""What only the target put into a run goes with it, or the receipt says that it stays."""

import shutil

import numpy as np
import pytest

import fedunlearn
from fedunlearn.data.sources import open_source
from fedunlearn.storage.forget_request import ForgetRequest
from tests.hospitals import PURGE, Hospitals, files_with, patients

MARKER = "a-rare-diagnosis"
WAYS = {"retrain": ({}, "retrain"), "purge": (PURGE, "purge"), "retrain on purge": (PURGE, "retrain")}


def with_leaver(home, **options):
    """Client "c" alone has one label, and its ages pull the scaling."""
    rows = {"a": patients("a"), "b": patients("b", shift=40)}
    return Hospitals(home / "project", rows=rows | {"c": patients("c", 40, ("no", MARKER, "yes"), 300)}, **options)


def export_all(run, project):
    (out := project.home / "out").mkdir()
    for name in ("model.safetensors", "model.pt2"):
        run.export(out / name)
    run.predict(project.home / "transfer.csv", out / "predictions.csv")
    return out


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_an_exact_erasure_takes_the_leaver_s_label_and_scaling_with_it(tmp_path, way, pooled):
    project = with_leaver(tmp_path, pooled=pooled, **WAYS[way][0])
    run, never = project.train(), project.twin(c=None).train()
    assert MARKER in run.status().classes and run.folder.config.data.columns != never.folder.config.data.columns
    receipt = run.forget("c", method=WAYS[way][1])
    assert (receipt.guarantee, receipt.qualifications) == ("exact", ())
    assert receipt.model_after == project.excluding("c").model_sha256
    assert way != "retrain" or receipt.model_after == never.model_sha256  # a purge run's roster sets its groups
    assert run.folder.config.data == never.folder.config.data and run.verify().ok
    assert files_with(MARKER, run.path) == files_with(MARKER, export_all(run, project)) == []


@pytest.mark.parametrize("way", WAYS)
def test_a_label_goes_with_the_last_rows_that_had_it_though_they_stay_in_the_file(tmp_path, way):
    project = with_leaver(tmp_path, ids=True, **WAYS[way][0])
    rare, others = ([row for row in project.rows["c"] if (row[4] == MARKER) == wanted] for wanted in (True, False))
    run = project.train()
    receipt = run.forget("c", samples=[row[0] for row in rare], method=WAYS[way][1])
    assert receipt.model_after == project.excluding(rows={"c": [row[0] for row in rare]}).model_sha256
    assert receipt.model_after == project.twin(c=others).train().model_sha256
    assert files_with(MARKER, run.path) == [] and project.train(run.path, rounds=6).verify().ok


@pytest.mark.parametrize("options", [{"replay": 0}, {"replay": 2}])
def test_a_correction_removes_the_label_s_name_and_owns_up_to_the_rest(tmp_path, options):
    project = with_leaver(tmp_path)
    run = project.train()
    receipt = run.forget("c", **options)
    assert receipt.guarantee == "approximate" and files_with(MARKER, run.path) == []
    assert [sentence.split()[1] for sentence in receipt.qualifications[-2:]] == ["scaling", "model"]
    assert files_with(MARKER, export_all(run, project)) == [] and run.audit().seeds
    assert run.forget("c", method="retrain").model_after == project.twin(c=None).train().model_sha256


@pytest.mark.parametrize("options", [{}, {"replay": 5}, {"effort": 1}])
def test_a_correction_that_runs_every_round_again_does_so_under_the_new_schema(tmp_path, options):
    project = with_leaver(tmp_path)
    receipt = project.train().forget("c", **options)
    assert (receipt.guarantee, receipt.model_after) == ("exact", project.twin(c=None).train().model_sha256)


def test_a_label_stays_where_another_client_has_since_got_it(tmp_path):
    project = with_leaver(tmp_path)
    run = project.train()
    project.write(a=project.rows["a"] + patients("later", 3, (MARKER,)))
    run.forget("c")
    assert MARKER in project.train(run.path, rounds=6).status().classes and not run.status().dropped_replies


def test_a_model_with_fixed_outputs_keeps_them_without_the_name(tmp_path):
    project = with_leaver(tmp_path, model__name="model:three_outputs")
    run = project.train()
    assert run.forget("c", method="retrain").model_after == project.excluding("c").model_sha256
    assert run.status().classes == ("(unused 0)", "no", "yes") and files_with(MARKER, run.path) == []


def test_a_purge_run_that_cannot_start_over_does_not_say_exact(tmp_path):
    project = with_leaver(tmp_path, **PURGE)
    run = project.train()
    (project.home / "transfer.csv").unlink()
    receipt = run.forget("c")
    assert receipt.guarantee == "approximate" and receipt.qualifications and files_with(MARKER, run.path) == []


def test_a_split_source_loses_the_erased_rows_part_in_the_schema(tmp_path):
    project = with_leaver(tmp_path, pooled=True, ids=True, data__partition="iid", data__clients=2, data__ignore="site")
    project.write(c=patients("c", 1, (MARKER,)))
    run = project.train(data__test_share=0)
    source = open_source(run.folder.settings)
    owner = next(client for client in "01" if "c-p0" in source.client_data(client, run.folder.config.data).train.ids)
    receipt = run.forget(owner, samples=["c-p0"], method="retrain")
    assert receipt.model_after == project.excluding(rows={owner: ["c-p0"]}, data__test_share=0).model_sha256
    assert files_with(MARKER, run.path) == []


def test_undoing_a_hold_brings_the_schema_back_and_a_suppression_follows_its_class(tmp_path):
    project = with_leaver(tmp_path)
    run, rows = project.train(), project.home / "transfer.csv"
    run.forget(label="yes")
    before, held = run.predict(rows), run.forget("c", method="retrain", hold=True)
    assert run.status().classes == ("no", "yes") and not run.predict(rows)[:, 1].any()
    run.restore(held.id)
    assert np.array_equal(run.predict(rows), before) and run.verify().ok


def test_an_erasure_in_the_middle_of_training_changes_the_schema_for_the_rest(tmp_path, tampered):
    def ask_in_round_three(message, context, call_next):
        if '"round":3' in message.content["fields"]["json"]:
            fedunlearn.Run(project.home / "live").submit(ForgetRequest(clients=["c"], method="retrain"))
        return call_next(message, context)

    project = with_leaver(tmp_path, data__test="transfer.csv")
    run, never = project.train(project.home / "live", tampered(ask_in_round_three)), project.twin(c=None).train()
    assert (run.model_sha256, run.status().accuracy) == (never.model_sha256, never.status().accuracy)


@pytest.mark.parametrize("fault", ["a cell", "an exception"])
@pytest.mark.parametrize("settings", [{}, PURGE], ids=["fedavg", "purge"])
def test_what_a_client_s_error_quotes_is_shown_and_never_stored(tmp_path, tampered, caplog, fault, settings):
    def quote(message, context, call_next):
        if fault == "an exception" and context.node_config["client-id"] == "b":
            raise ValueError(f"cannot take {MARKER}")
        return call_next(message, context)

    project = Hospitals(tmp_path / "project", **settings)
    run = fedunlearn.Run(project.train().path, tampered(quote))
    request = run.submit(ForgetRequest(clients=["e"], method="retrain"))
    if fault == "a cell":
        project.write(b=[*project.rows["b"], *patients("typo", 1, (MARKER,))])
    assert 'client "b"' in run.wait(request.id).error and MARKER in caplog.text
    project.train(run.path, tampered(quote), rounds=6)
    assert files_with(MARKER, run.path) == []


def test_what_was_written_into_the_run_folder_goes_with_the_model_and_other_files_stay(tmp_path):
    project = Hospitals(tmp_path / "project")
    run = project.train()
    (inner := run.path / "mine").mkdir()
    (tmp_path / "link").symlink_to(inner)
    run.export(run.path / "model.safetensors")
    run.export(tmp_path / "link" / "model.pt2")
    run.predict(project.home / "transfer.csv", inner / "predictions.csv")
    shutil.copy(run.path / "model.safetensors", inner / "copied.bin")
    (inner / "notes.txt").write_text("mine")
    receipt = run.forget("e")
    assert [path.name for path in inner.iterdir()] == ["notes.txt"] and not (run.path / "model.safetensors").exists()
    assert "holds 1 file" in receipt.qualifications[-1]
    with pytest.raises(fedunlearn.Refused, match="the run's own"):
        run.export(run.path / "store" / "model.safetensors")
