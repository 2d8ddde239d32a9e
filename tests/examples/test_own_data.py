import csv
import runpy
from pathlib import Path

import pytest
from sklearn.datasets import load_digits

import fedunlearn

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / name / "run.py"))


def predictions(folder):
    with (folder / "predictions.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_hospitals_forget_a_patient_of_three_get_a_certificate_and_still_tell_high_risk_from_low(tmp_path, capsys):
    example("hospitals")["main"](tmp_path)
    said = capsys.readouterr().out
    high, low = (float(line.split()[-1]) for line in said.splitlines()[-2:])
    assert high > 0.9 > 0.1 > low and said.count("of the patient's visits") == 3 and "Withdraw" in said
    page = (tmp_path / "certificate.html").read_text()
    assert "DSR-2027-014" in page and "ward-model" in page and "480217" not in page


def test_offices_forget_one_of_them_and_still_name_new_images(tmp_path):
    images = example("images")
    images["main"](tmp_path)
    truth = {f"{number:04}.png": images["NAMES"][digit] for number, digit in enumerate(load_digits().target)}
    assert sum(row["prediction"] == truth[row["id"]] for row in predictions(tmp_path)) >= 85
    assert fedunlearn.Run(tmp_path / "run").status().clients["lyon"] == "forgotten"


def test_a_pretrained_encoder_learns_news_topics_from_few_rows_and_logs_only_its_head(tmp_path, shared_data):
    transformers = pytest.importorskip("transformers")
    try:
        transformers.AutoConfig.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    except OSError:
        pytest.skip("Hugging Face cannot be reached")
    lines = (shared_data / "ag-news-7600.csv").read_text().splitlines(keepends=True)
    (tmp_path / "news.csv").write_text("".join(lines[::38]))
    example("text")["main"](tmp_path / "news.csv", tmp_path)
    assert [row["prediction"] for row in predictions(tmp_path)] == ["2", "3"]  # sport, business
    assert fedunlearn.Run(tmp_path / "run").folder.config.layout.size == 4 * (384 + 1)
