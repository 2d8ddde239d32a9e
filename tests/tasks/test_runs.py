"""Each task, from its files through training and erasure to its answers."""

import csv
import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from prometheus_client import generate_latest
from typer.testing import CliRunner

import fedunlearn
from fedunlearn import Refused
from fedunlearn.cli import app
from fedunlearn.service.metrics import RunMetrics
from fedunlearn.standalone.predictor import Predictor

TASKS = ["regression", "multi-label", "segmentation"]


def rows_of(task, seed, rows=48):
    rng = np.random.default_rng(seed)
    if task == "segmentation":
        x = rng.random((rows, 5, 6), np.float32)
        return x, 255 * (x > 0.5).astype(np.uint8)
    x = rng.normal(size=(rows, 3)).astype(np.float32)
    return x, x > 0 if task == "multi-label" else 50_000 + 9000 * x[:, 0]


@pytest.fixture(scope="module", params=TASKS)
def trained(request, tmp_path_factory):
    """Four sites, of which "d" records every target wrongly."""
    task, home = request.param, tmp_path_factory.mktemp("task")
    (home / "sites").mkdir()
    for seed, site in enumerate("abcd"):
        x, y = rows_of(task, seed)
        y = np.full_like(y, y.max()) if site == "d" else y
        np.savez(home / f"sites/{site}.npz", x=x, y=y, id=np.arange(48), person=np.arange(48) % 8)
    settings = {"task": task, "rounds": 8, "local.lr": 0.1, "local.batch-size": 10, "data.subject-column": "person"}
    settings["data.source"] = home / "sites"
    return fedunlearn.train(out=home / "run", settings=settings), settings


@pytest.fixture
def run(trained, tmp_path):
    return fedunlearn.Run(shutil.copytree(trained[0].path, tmp_path / "run"))


def error(run):
    """The mean error of `predict` on new rows, as a share of the targets' spread."""
    x, y = rows_of(run.status().task, 9)
    answers = run.predict(x)
    answers = 255 * answers[:, 1] if answers.ndim == 4 else answers
    assert answers.shape == y.shape and answers.dtype == np.float32
    return np.abs(answers - y).mean() / y.std()


def test_the_default_erasure_takes_a_sites_bias_away_and_retraining_is_exact(trained, run, tmp_path):
    never = fedunlearn.train(out=tmp_path / "never", settings=trained[1] | {"exclude": "d"})
    before, wanted = error(run), error(never)
    assert run.forget("d").method == "lmcleaner"
    assert wanted < 0.7 and abs(error(run) - wanted) < 0.25 * (before - wanted)
    assert run.forget("d", method="retrain").guarantee == "exact"
    assert run.status().model_sha256 == never.status().model_sha256 and run.verify().ok


def test_rows_and_people_are_forgotten(run):
    for wanted in ({"client": "a", "samples": ["1", "2", "4"]}, {"subject": "3"}):
        before = run.status().model_sha256
        assert run.forget(**wanted).state == "done" and run.status().model_sha256 != before


def test_what_needs_classes_says_so(trained, run, tmp_path):
    attempts = [lambda: run.forget(label="1"), lambda: run.forget("a", method="fedup")]
    backdoor = {"scenario.name": "backdoor", "scenario.client": "a"}
    for change in ({"strategy": "purge"}, backdoor, {"exclude-classes": "1"}):
        attempts.append(lambda change=change: fedunlearn.train(out=tmp_path / "no", settings=trained[1] | change))
    for attempt in attempts:
        with pytest.raises(Refused, match='serves only task = "classification"'):
            attempt()
    assert not (tmp_path / "no").exists()


def test_metrics_reach_the_command_line_and_prometheus(run):
    main, status = run.folder.config.task.main_metric, run.status()
    shown, as_json = (CliRunner().invoke(app, ["status", str(run.path), *flag]).stdout for flag in ([], ["--json"]))
    assert f"{status.metrics[main]:.3f}" in shown and json.loads(as_json)["metrics"] == status.metrics
    assert f'fedunlearn_metric{{name="{main}"}} {status.metrics[main]}' in generate_latest(RunMetrics(status)).decode()


def test_an_exported_folder_answers_as_the_run_does(run, tmp_path):
    x, _ = rows_of(run.status().task, 9, rows=3)
    run.export(tmp_path / "export")
    answers = Predictor(tmp_path / "export").predict(x)
    assert answers.values == pytest.approx(run.predict(x), rel=1e-4) and len(answers.labels) == 3
    if answers.values.ndim == 4:
        assert set(np.unique(answers.labels)) == {0, 255}
        with pytest.raises(Refused, match=r"must end in \.npy"):
            run.predict(x, tmp_path / "masks.csv")


def test_a_leavers_part_in_the_scaling_of_targets_goes_with_it(train, write, rng, tmp_path):
    for site, factor in (("a", 1), ("b", 300)):
        write(f"sites/{site}.csv", dose=(x := rng.normal(size=40)), days=factor * (20 + 3 * x))
    settings = {"task": "regression", "data__source": tmp_path / "sites", "data__label": "days", "rounds": 3}
    run, never = train(**settings), train(**settings, exclude="b")
    assert any("targets" in sentence for sentence in run.forget("b", replay=0).qualifications)
    run.forget("b", method="retrain")
    assert run.folder.config.data.targets == never.folder.config.data.targets
    run.predict({"dose": [0.0]}, tmp_path / "out.csv")
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    run.export(tmp_path / "model.pt2")
    exported = torch.export.load(tmp_path / "model.pt2").module()(torch.zeros(2, 1))
    assert exported[0].item() == pytest.approx(float(row["prediction"])) == pytest.approx(20, abs=2)


def test_a_label_that_only_the_leaver_had_goes_with_it(train, write, rng, tmp_path):
    for site, tags in (("a", ["=x|y", "y", ""]), ("b", ["rare|y", "=x", "y"])):
        write(f"sites/{site}.csv", size=np.tile([1, 0, -1], 12) + rng.normal(0, 0.1, 36), label=tags * 12)
    run = train(task="multi-label", data__source=tmp_path / "sites", local__epochs=4)
    run.forget("b", method="retrain")
    run.predict({"size": [1, -1]}, tmp_path / "out.csv")
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header == ["prediction", "'=x", "y"] and [row[0] for row in rows] == ["'=x|y", ""]


def test_a_comparison_judges_a_regression_by_its_own_metric(tmp_path):
    x, y = rows_of("regression", 0, rows=200)
    np.savez(tmp_path / "all.npz", x=x, y=y)
    settings = {"task": "regression", "data.source": tmp_path / "all.npz", "scenario.name": "biased", "rounds": 4}
    settings |= {"data.clients": 4, "data.partition": "iid", "local.batch-size": 10}
    study = fedunlearn.compare(out=tmp_path / "out", settings=settings, methods=["none", "retrain"], seeds=1)
    none, retrain = study.seeds[0].trials
    assert none.findings["kl"].verdict == "outside the noise" and retrain.verdict == "within the noise"
    assert none.findings["test_r2"].gap < 0 and none.metrics["rmse"] > retrain.metrics["rmse"] > 100
    assert "RMSE" in (tmp_path / "out/report.html").read_text()


def test_the_example_predicts_nearer_the_truth_once_the_biased_clinic_is_forgotten(tmp_path, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/regression/run.py"))["main"](tmp_path)
    true, before, after = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert abs(after - true) < 10 and before - true > 20
