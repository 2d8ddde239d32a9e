import hashlib
import json
import os
import shutil

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key

import fedunlearn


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


def test_the_signing_key_can_be_kept_elsewhere(run, tmp_path, monkeypatch):
    key = (run.path / "signing-key.pem").rename(tmp_path / "vault.pem")
    with pytest.raises(fedunlearn.Refused, match="FEDUNLEARN_SIGNING_KEY"):
        run.forget("1")
    assert run.status().requests == []
    monkeypatch.setenv("FEDUNLEARN_SIGNING_KEY", str(key))
    assert run.forget("1", replay=0).signature and run.verify().ok
