import json
import logging
import tomllib

import pytest
from typer.testing import CliRunner

import fedunlearn
from fedunlearn.cli import app

ODD = 'ward "\x1b[31m\n[local]'


@pytest.fixture
def sites(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sites").mkdir()

    def write(label="label", **more):
        for site in "ab":
            rows = [{"id": f"{site}{n}", "age": n % 17, ODD: "xyz"[n % 3], label: n % 2} for n in range(40)]
            rows = [row | {name: value(n) for name, value in more.items()} for n, row in enumerate(rows)]
            (tmp_path / "sites" / f"{site}.jsonl").write_text("\n".join(map(json.dumps, rows)))

    return write


def inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *arguments], catch_exceptions=False).stdout


def test_it_shows_what_train_shows_and_writes_settings_that_train(sites, tmp_path, caplog):
    sites()
    (tmp_path / "project").mkdir()
    printed = inspect("sites", "--out", "project/experiment.toml")
    stated = {"source": "../sites", "label": "label", "id-column": "id", "categories": [ODD]}
    assert (
        tomllib.loads(printed) == tomllib.loads((tmp_path / "project/experiment.toml").read_text()) == {"data": stated}
    )
    assert "\x1b" not in printed and "80 rows in 2 files" in printed
    with caplog.at_level(logging.INFO, "fedunlearn"):
        fedunlearn.train(out="guessed", settings={"data.source": "sites", "rounds": 1})
    table = next(message for message in caplog.messages if message.startswith("column")).splitlines()
    assert [line.split()[-2:] for line in table[1:3]] == [["out", "identifier"], ["input", "number"]]
    assert all(f"# {line}\n" in printed for line in table)
    run = fedunlearn.train("project/experiment.toml", out="stated", settings={"rounds": 1})
    assert run.forget("a", samples=["a7"]).state == "done"


def test_what_is_in_doubt_is_shown_and_left_for_the_user_to_state(sites):
    sites("ill", unit_id=lambda n: n % 4)
    found = json.loads(inspect("sites", "--json"))
    assert {use["column"]: use["role"] for use in found["columns"]}["unit_id"] == "in doubt"
    assert found["settings"]["label"] == "" and "unit_id" not in json.dumps(found["settings"])
    assert "Set data.label" in found["problem"]
    assert (
        json.loads(inspect("sites", "--json", "--set", "data.label=ill", "--set", "data.ignore=unit_id"))["problem"]
        is None
    )


def test_a_wide_table_is_summed_up_and_no_file_is_overwritten(sites, tmp_path):
    sites(**{f"gene{g}": lambda n: n / 7 for g in range(500)})
    printed = inspect("sites")
    assert "497 more" in printed and len(printed.splitlines()) < 25
    (tmp_path / "mine.toml").write_text("rounds = 3")
    with pytest.raises(fedunlearn.Refused, match="Name a new file"):
        inspect("sites", "--out", "mine.toml")
    assert (tmp_path / "mine.toml").read_text() == "rounds = 3"
