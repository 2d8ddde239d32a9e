import hashlib
import json
import os
import shutil
import sqlite3
from contextlib import closing

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key

import fedunlearn
from fedunlearn.storage.forget_request import ForgetRequest


@pytest.fixture
def receipts(run):
    return [run.forget(client, replay=0) for client in "123"]


def test_the_documented_recipe_checks_a_receipt_and_its_link(run, receipts):
    def canonical(fields):
        return json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()

    first, second = (json.loads(receipt.model_dump_json()) for receipt in receipts[:2])
    assert (first["previous"], second["previous"]) == ("0" * 64, hashlib.sha256(canonical(first)).hexdigest())
    signature = bytes.fromhex(second.pop("signature"))
    load_pem_public_key((run.path / "public-key.pem").read_bytes()).verify(signature, canonical(second))
    assert second["asked_by"].startswith("user:") and second["asked_at"] <= second["finished_at"]


@pytest.mark.parametrize(
    ("sql", "problem"),
    [
        ("UPDATE requests SET body = replace(body, 'approximate', 'exact') WHERE number = 2", "receipt {1} was edited"),
        ("DELETE FROM requests WHERE number = 1", "the receipt before {1} was removed"),
        ("DELETE FROM requests WHERE number = 2", "the receipt before {2} was removed"),
        ("DELETE FROM requests WHERE number = 3", "the last receipt was removed"),
        ("DELETE FROM requests", "the last receipt was removed"),
        ("UPDATE requests SET body = 'x'", "is damaged"),
        ("INSERT INTO made_from VALUES ('updates/1', 'client/2')", 'receipt {1} says that client "2" is erased'),
        ("DELETE FROM artefacts WHERE kind = 'updates' AND key = '8'", "not"),
    ],
)
def test_a_changed_ledger_is_named(run, receipts, sql, problem):
    assert run.verify().ok
    run.folder.database.execute(sql)
    verdict = run.verify()
    assert not verdict.ok and problem.format(*(receipt.id for receipt in receipts)) in " ".join(verdict.problems)


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 100)])
def test_a_damaged_file_is_named(run, cli, damage):
    path = run.folder.store.checked_path(run.folder.store.get("checkpoint", 2))
    damage(path)
    assert path.name in cli("verify", run.path, code=1)


def test_an_exported_head_shows_a_run_that_was_rolled_back(run, tmp_path):
    run.forget("1", replay=0)
    backup, early = fedunlearn.Run(shutil.copytree(run.path, tmp_path / "backup")), run.verify().head
    run.forget("2", replay=0)
    assert run.verify(head=early).ok and backup.verify().ok
    assert not backup.verify(head=run.verify().head).ok


def test_one_receipt_verifies_against_the_public_key_alone(run, train, cli, tmp_path):
    receipt, key = (
        cli("forget", run.path, "--client", "1", "--json"),
        shutil.copy(run.path / "public-key.pem", tmp_path),
    )
    shutil.rmtree(run.path)
    file = tmp_path / "receipt.json"
    file.write_text(json.dumps(receipt, indent=2))
    assert cli("verify", file, "--public-key", key, "--json")["ok"]
    assert "this key" in cli("verify", file, "--public-key", train(rounds=1).path / "public-key.pem", code=1)
    file.write_text(json.dumps(receipt | {"target": {"clients": ["2"]}}))
    assert "edited" in cli("verify", file, "--public-key", key, code=1)


def graft(old, new, *facts):
    """Give a backup the later receipts, and these of the later ledger's facts."""
    with closing(sqlite3.connect(old.folder.database.path)) as ledger, ledger:
        ledger.execute("ATTACH ? AS new", (str(new.folder.database.path),))
        ledger.execute("INSERT OR REPLACE INTO requests SELECT * FROM new.requests")
        for name in facts:
            ledger.execute("INSERT OR REPLACE INTO facts SELECT * FROM new.facts WHERE name = ?", (name,))


@pytest.mark.parametrize("facts", [["head"], ["head", "seal"], ["head", "seal", "tallies"]])
@pytest.mark.parametrize("more_rounds", [0, 2])
def test_a_model_from_before_an_erasure_fails_under_the_later_receipts(
    train, client_files, tmp_path, facts, more_rounds
):
    run = train(data__source=client_files("a", "b", "c"))
    backup = fedunlearn.Run(shutil.copytree(run.path, tmp_path / "backup"))
    run.forget("a", samples=[1, 2, 3], method="retrain")
    for each in (run, backup):
        fedunlearn.train(out=each.path, settings={"rounds": 8 + more_rounds})
    graft(backup, run, *facts)
    assert run.verify().ok and not backup.verify(run.path / "public-key.pem", run.verify().head).ok
    with pytest.raises(fedunlearn.FedUnlearnError, match="is damaged"):  # or training would seal it anew
        fedunlearn.train(out=backup.path, settings={"rounds": 12})


@pytest.mark.parametrize(
    "sql",
    [
        """UPDATE artefacts SET notes = replace(notes, '"exact": false', '"exact": true')""",
        "UPDATE artefacts SET notes = replace(notes, '[0, 1, ', '[1, 0, ') WHERE key = 'schema'",
        "DELETE FROM made_from WHERE source = 'client/4'",
        "UPDATE made_from SET source = 'client/x' WHERE source = 'client/4' AND artefact = 'updates/3'",
        "INSERT INTO held_artefacts SELECT * FROM artefacts",
        "DELETE FROM facts WHERE name = 'seal'",
        """UPDATE facts SET value = replace(value, '"rounds": 8', '"rounds": 9') WHERE name = 'served'""",
    ],
)
def test_a_well_formed_edit_of_the_ledger_is_noticed(run, sql):
    run.forget("1", replay=0)
    run.folder.database.execute(sql)
    assert "seal" in " ".join(run.verify().problems)


def test_a_request_that_is_marked_as_applied_without_being_so_is_never_signed(run):
    request = run.submit(ForgetRequest(clients=["1"], method="retrain"))
    run.folder.requests.save(request.but(state="running", model_after=run.model_sha256))
    with pytest.raises(fedunlearn.FedUnlearnError, match="was applied"):
        run.wait(request.id)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda fields: fields["brief"]["settings"]["local"].update(lr=0.2), "local.lr"),
        (lambda fields: fields["brief"]["settings"].update(exclude="2"), "exclude"),
        (lambda fields: fields["clients"].pop(0), "clients"),
        (lambda fields: fields.update(excluded_rows={"1": ["5"]}), "excluded_rows"),
    ],
)
def test_an_edit_of_the_settings_is_named(run, edit, named):
    edit(fields := json.loads((run.path / "run.json").read_text()))
    (run.path / "run.json").write_text(json.dumps(fields))
    assert f"run.json was edited: {named} " in " ".join(fedunlearn.Run(run.path).verify().problems)


def test_a_run_cannot_shed_its_seal_by_passing_for_an_older_format(run):
    run.forget("1", replay=0)
    (run.path / "run.json").write_text(run.folder.manifest.model_copy(update={"format": 1}).model_dump_json())
    run.folder.database.execute("DELETE FROM facts WHERE name = 'seal'")
    assert "has no seal" in " ".join(fedunlearn.Run(run.path).verify().problems)


def test_the_signing_key_can_be_kept_elsewhere(run, tmp_path, monkeypatch):
    key = (run.path / "signing-key.pem").rename(tmp_path / "vault.pem")
    with pytest.raises(fedunlearn.Refused, match="FEDUNLEARN_SIGNING_KEY"):
        run.forget("1")
    assert run.status().requests == []
    monkeypatch.setenv("FEDUNLEARN_SIGNING_KEY", str(key))
    assert run.forget("1", replay=0).signature and run.verify().ok
