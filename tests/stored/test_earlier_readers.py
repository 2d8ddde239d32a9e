"""Runs whose files were first read by other rules than today's."""

import json

import pytest

import fedunlearn
from fedunlearn.data import agreement
from fedunlearn.standalone import roles
from fedunlearn.storage.rounds import RoundLog


def write_sites(folder, suffix, header, line):
    (folder / "sites").mkdir()
    for site in "abc":
        (folder / "sites" / f"{site}.{suffix}").write_text(header + "".join(map(line, range(40))))
    return folder / "sites"


@pytest.mark.parametrize("source", ["sites", "sites/a.csv"])
def test_a_counter_that_became_an_input_stays_one(source, train, tmp_path, monkeypatch):
    write_sites(tmp_path, "csv", "n,size,label\n", lambda n: f"{n},{n % 7},{n % 2}\n")
    with monkeypatch.context() as earlier:
        earlier.setattr(agreement, "ROLES_VERSION", 1)
        earlier.setattr(roles, "names_rows", lambda name, cells: False)
        run = train(data__source=source, data__partition="iid", rounds=2)
    for client in list(run.status().clients)[:2]:
        assert run.forget(client, method="retrain").guarantee == "exact"
    assert [column.name for column in run.folder.config.data.columns] == ["n", "size"]


def test_a_tsv_keeps_the_rows_that_its_quotes_gave_it(train, tmp_path):
    quotes = {10: '"we shall see', 20: 'that was that"'}
    sites = write_sites(tmp_path, "tsv", "text\tlabel\n", lambda n: f"{quotes.get(n, f'remark {n}')}\t{n % 2}\n")
    run = train(data__source=sites, data__quotes="yes", data__test_share=0, rounds=1)
    manifest = json.loads((run.path / "run.json").read_text())
    del manifest["brief"]["settings"]["data"]["quotes"]
    (run.path / "run.json").write_text(json.dumps(manifest))
    train(run.path, data__source=sites, data__test_share=0, data__quotes="auto", rounds=2)
    assert fedunlearn.Run(run.path).forget("b", method="retrain").guarantee == "exact"
    assert [RoundLog(run.folder).cohort(number)["a"].rows for number in (1, 2)] == [30, 30]
