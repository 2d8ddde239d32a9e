import re
import shlex
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from fedunlearn.cli import app
from fedunlearn.data.sources import open_source
from fedunlearn.settings.definition import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_python_page_runs(tmp_path, monkeypatch, train):
    session, own_training = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(session, names)
    assert not names["probabilities"][:, 7].any() and (tmp_path / "runs/digits.pt2").exists()
    (tmp_path / "own_training.py").write_text(own_training)
    assert train(local__train="own_training:train", local__lr=0.002).status().accuracy > 0.6


def commands(page):
    """The `fedunlearn` commands in a page's code blocks, with optional parts written out."""
    blocks = re.findall(r"^```(?:sh)?\n(.*?)^```$|^```\w+\n.*?^```$", page.read_text(), re.DOTALL | re.MULTILINE)
    lines = "".join(blocks).replace("\\\n", "").splitlines()
    plain = (re.sub(r"[\[\]]| > \S+", "", line) for line in lines if line.startswith("fedunlearn "))
    return [shlex.split(line, comments=True)[1:] for line in plain]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_each_command_is_one_that_the_program_takes(page):
    for words in commands(page):
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        assert command.make_context(command.name, words).params is not None


@pytest.mark.parametrize("page", ["README.md", "docs/purge.md", "docs/lmcleaner.md", "docs/fedup.md"])
def test_a_pages_commands_run_in_turn(page, tmp_path, monkeypatch, train):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "simulations").symlink_to(ROOT / "simulations")
    for words in commands(ROOT / page):
        if "RUN" in words and "REQUEST_ID" not in words:
            run = train(data__clients=10, rounds=4)
            own = open_source(run.folder.settings).client_data("3", run.folder.config.data).train
            (tmp_path / "rows.txt").write_text(own.ids[0])
        known = {"RUN": run.path} if "RUN" in words else {}
        known |= {"REQUEST_ID": run.status().requests[-1].id} if "REQUEST_ID" in words else {}
        done = CliRunner().invoke(app, [str(known.get(word, word)) for word in words], catch_exceptions=False)
        assert done.exit_code == 0 and done.stdout, words


def test_every_setting_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert [key for key in Settings().dotted() if f"`{key}`" not in text and f"`{key} =" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
