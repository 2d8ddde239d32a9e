"""Run folders that released versions wrote."""

import json
from typing import get_args

import numpy as np
import pytest

import fedunlearn
from fedunlearn.settings.definition import Settings
from fedunlearn.storage import receipts
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.manifest import FORMAT
from fedunlearn.storage.rounds import RoundLog
from tests.hospitals import files_with
from tests.stored.archives import HERE, extract


def test_every_format_has_a_run_of_each_strategy():
    strategies = set(get_args(Settings.model_fields["strategy"].annotation))
    assert {path.name.partition(".")[0] for path in (HERE / f"format-{FORMAT}").iterdir()} == strategies
    assert len(list(HERE.glob("format-*"))) == FORMAT


@pytest.mark.parametrize("archive", sorted(HERE.glob("format-*/*")), ids=lambda path: f"{path.parent.name}/{path.name}")
def test_it_opens_verifies_forgets_and_trains_on(archive, tmp_path):
    extract(archive, tmp_path)
    run = fedunlearn.Run(tmp_path)
    before = run.verify()
    assert before.ok and before.receipts >= 1 and run.status().clients["0"] == "forgotten"
    assert run.predict("digits").shape == (1797, 10)
    receipt = run.forget("1")
    assert receipt.model_after != receipt.model_before and receipt.previous == before.head
    settings = run.folder.settings
    if settings.strategy != "purge":
        for request in run.folder.exclusions().in_force:
            if request.guarantee == "suppressed":
                run.restore(request.id)
        run.forget("2", method="retrain")
        fresh = settings.dotted() | {"exclude": "0,1,2", "rounds": 6}
        longer = fedunlearn.train(out=tmp_path, settings={"rounds": 6}).model().state_dict()
        wanted = fedunlearn.train(out=tmp_path.with_name(f"{tmp_path.name}-fresh"), settings=fresh).model().state_dict()
        # Not the same bytes, since another kind of processor may have drawn the stored initial weights.
        assert all(longer[name].allclose(tensor, atol=1e-3) for name, tensor in wanted.items())
    assert run.verify(head=before.head).ok and run.folder.manifest.format == FORMAT


def unpack(name, folder):
    """A whole project of format 1, with its hospitals' files and its model, in another place than where it was made."""
    archive = HERE / "projects-1" / f"{name}.tar.xz"
    extract(archive, folder)
    return fedunlearn.Run(folder / "run")


def point_at_its_files(run):
    return fedunlearn.train(run.path.with_name("experiment.toml"), out=run.path)


def assert_as_if_never_there(run, **excluded):
    fresh = fedunlearn.train(run.path.with_name("experiment.toml"), out=run.path.with_name("fresh"), settings=excluded)
    wanted = fresh.model().state_dict()
    assert all(tensor.allclose(wanted[name], atol=1e-4) for name, tensor in run.model().state_dict().items())
    assert run.verify().ok and files_with("only-at-e", run.path) == []


@pytest.mark.parametrize("archive", sorted(HERE.glob("projects-1/*")), ids=lambda path: path.name)
def test_a_project_reads_as_it_was_written_until_it_is_worked_on(archive, tmp_path, snapshot):
    run = unpack(archive.name.partition(".")[0], tmp_path)
    files, key = snapshot(run.path), receipts.public_key(run.path / "public-key.pem")
    assert run.verify().ok and run.status().clients["b"] != "active"
    assert all(receipts.signed_by(json.loads(receipt.model_dump_json()), key) for receipt in run.status().requests)
    assert snapshot(run.path) == files
    before, head = run.status(), run.verify().head
    after = point_at_its_files(run).status()
    assert (after.model_sha256, after.requests) == (before.model_sha256, before.requests) and run.verify(head=head).ok


def test_a_hold_can_be_undone_and_numbered_rows_stay_out(tmp_path):
    run = point_at_its_files(unpack("numbered-rows-erased-and-a-hold", tmp_path))
    held, file = run.status().requests[-1], tmp_path / "data" / "a.csv"
    assert run.restore(held.id).model_after == held.model_before
    (tmp_path / "rows.txt").write_text("0\n1\n2\n")
    header, *lines = file.read_text().splitlines(keepends=True)
    file.write_text("".join([header, *lines[:0:-1]]))
    run.forget("e", method="retrain")
    file.write_text("".join([header, *lines]))
    assert_as_if_never_there(run, **{"exclude": "e", "exclude-samples": "a:rows.txt"})
    assert not (run.path / "export.safetensors").exists()
    assert not any("moved" in np.load(path) for path in run.path.glob("sites/*/rows.npz"))


def test_suppressions_can_be_restored_and_named_rows_stay_out(tmp_path):
    run = point_at_its_files(unpack("named-rows-erased-and-suppressions", tmp_path))
    run.forget("e", method="retrain")
    assert run.status().details["hidden_classes"] == ["yes"] and not run.predict(tmp_path / "data/a.csv")[:, 1].any()
    for request in run.status().requests[1:3]:
        run.restore(request.id)
    (tmp_path / "rows.txt").write_text("a-p0\na-p1\na-p2\n")
    assert_as_if_never_there(run, **{"exclude": "e", "exclude-samples": "a:rows.txt"})


def test_a_pooled_file_goes_on_as_it_was_dealt(tmp_path):
    run = point_at_its_files(unpack("pooled", tmp_path))
    rows = RoundLog(run.folder).cohort(4)["c"].rows
    run.forget("a", samples=[f"a-p{number}" for number in range(20)])  # some of which the server took for testing
    assert run.forget("e", method="retrain").guarantee == "exact"
    assert RoundLog(run.folder).cohort(4)["c"].rows == rows and run.verify().ok


def test_a_crash_in_the_middle_of_the_upgrade_loses_nothing(tmp_path, monkeypatch):
    run = unpack("numbered-rows-erased-and-a-hold", tmp_path)
    held = run.status().requests[-1]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(RunFolder, "amend", lambda *arguments, **changes: 1 / 0)
        point_at_its_files(run)
    assert run.folder.manifest.format == 1 and run.verify().ok
    assert point_at_its_files(run).restore(held.id).model_after == held.model_before and run.verify().ok


def test_an_old_model_under_later_receipts_is_not_given_a_seal(tmp_path):
    run = unpack("numbered-rows-erased-and-a-hold", tmp_path)
    with run.folder.database.transaction():
        run.folder.store.end_hold(restore=True)
        served = run.folder.database.fact("served")
        run.folder.database.set_fact("served", served | {"sha256": run.status().requests[-1].model_before})
    assert "not the one that receipt" in " ".join(run.verify().problems)
    with pytest.raises(fedunlearn.FedUnlearnError, match="is damaged"):
        point_at_its_files(run)
