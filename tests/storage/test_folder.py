import json
import shutil
import stat

import pytest
import torch

import fedunlearn
from fedunlearn.storage.store import client_source


def test_only_the_owner_can_read_a_run(train):
    run = train(rounds=1)
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [run.path, *run.path.rglob("*")]} == {0}


def test_a_moved_run_works(run, tmp_path):
    moved = fedunlearn.Run(shutil.move(run.path, tmp_path / "else where? #1"))
    assert moved.forget("1").state == "done" and moved.verify().ok


def test_a_newer_format_is_refused_by_its_version(run):
    (run.path / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(fedunlearn.Refused, match="format 99"):
        fedunlearn.Run(run.path)


def test_a_second_trainer_is_refused(run, train):
    with run.folder.locked(), pytest.raises(fedunlearn.Refused, match="another process"):
        train(out=run.path, rounds=9)
    assert run.folder.settings.rounds == 8


def test_a_folder_of_other_files_is_left_alone(train, tmp_path, snapshot):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(fedunlearn.Refused, match=r"thesis\.txt"):
        train(out=tmp_path)
    assert list(snapshot(tmp_path).values()) == [b"mine"]


def test_a_run_that_lost_its_ledger_is_not_started_afresh(run, train):
    (run.path / "ledger.sqlite").unlink()
    with pytest.raises(fedunlearn.Refused, match=r"lost its ledger"):
        train(out=run.path)


def test_erasure_follows_what_was_made_from_what(run):
    store, tensors = run.folder.store, {"t": torch.ones(1)}
    mine = store.stage("a", 1, tensors, [client_source("x")])
    store.replace([mine, store.stage("b", "x/y", tensors, ["a/1"]), store.stage("c", 1, tensors, [client_source("y")])])
    with pytest.raises(fedunlearn.FedUnlearnError, match="made from b/x/y, which is being erased"):
        store.replace([store.stage("d", 1, tensors, ["b/x/y"])], erased=[client_source("x")])
    assert store.get("a", 1)
    store.replace([], erased=[client_source("x")])
    store.delete_unnamed()
    assert sorted(path.name[0] for path in store.folder.glob("?-*")) == ["c"]
