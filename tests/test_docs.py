import re
from pathlib import Path

import pytest

from fedunlearn.settings.definition import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_python_page_runs(tmp_path, monkeypatch, train):
    session, own_training = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(session, names)
    assert not names["probabilities"][:, 7].any() and (tmp_path / "runs/digits.pt2").exists()
    (tmp_path / "own_training.py").write_text(own_training)
    assert train(local__train="own_training:train", local__lr=0.002).status().accuracy > 0.6


def test_every_setting_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert [key for key in Settings().dotted() if f"`{key}`" not in text and f"`{key} =" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
