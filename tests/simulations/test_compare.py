import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import fedunlearn
from fedunlearn.simulations.demo import EXPERIMENT
from fedunlearn.simulations.studies.seed_comparison import TrainedRun
from fedunlearn.storage.forget_request import ForgetRequest

ROOT = Path(__file__).parents[2]
RIVALS = ["none", "fine-tune", "federaser", "not", "pga", "fedosd", "fedquit"]
NAMES = ["=1+1", "<img src=x onerror=document.title='run'>", "$\\frac$", "plain"]
TINY = {"rounds": 4, "data.clients": 4, "data.limit": 400}


def test_every_method_runs_and_each_rival_weakens_the_backdoor(tmp_path):
    settings = {
        "data.clients": 5,
        "rounds": 18,
        "purge.students": 2,
        "purge.student-epochs": 3,
        "purge.teacher-epochs": 3,
    }
    study = fedunlearn.compare(EXPERIMENT, out=tmp_path, seeds=1, settings=settings)
    trials = {trial.method: trial for trial in study.seeds[0].trials}
    assert (
        set(trials) == {"lmcleaner", "fedup", "purge", "retrain", "sampled-retrain", *RIVALS}
        and study.seeds[0].took_hold
    )
    lesson, kl = ({name: t.findings[measure].value for name, t in trials.items()} for measure in ("lesson", "kl"))
    assert kl["retrain"] == kl["purge"] == 0 and trials["none"].verdict == "outside the noise"
    assert kl["lmcleaner"] < min(kl[name] for name in RIVALS)
    assert all(lesson[name] < lesson["fine-tune"] < lesson["none"] for name in RIVALS[2:])
    assert all(trials[name].findings["test_accuracy"].value > 0.6 for name in RIVALS)
    assert trials["none"].cost.bytes_sent == 0 < trials["lmcleaner"].cost.bytes_sent < trials["retrain"].cost.bytes_sent


def test_a_rival_promises_nothing_and_leaves_the_erasure_owed(run, train):
    with pytest.raises(fedunlearn.Refused, match="for comparisons"):
        run.admission.submit(ForgetRequest(clients=["1"], method="not"), asked_by="client:1")
    assert run.forget("1", method="not").guarantee == "none" and run.status().clients["1"] == "barred"
    assert run.forget("1", method="retrain").model_after == train(exclude="1").model_sha256


def test_seeds_on_ray_equal_seeds_in_turn_with_a_method_from_outside(cli, tmp_path):
    shutil.copy(ROOT / "examples/own-method/rewind.py", tmp_path)
    assert (tmp_path / "rewind.py").read_text().split('"""\n\n', 1)[1] in (ROOT / "docs/evaluation.md").read_text()
    flags = ["--methods", "none,rewind:Rewind", "--seeds", 2, *(f"--set={key}={value}" for key, value in TINY.items())]
    studies = [cli("compare", "--out", engine, "--engine", engine, *flags, "--json") for engine in ("ray", "local")]
    findings = [[(t["method"], t["findings"]) for seed in study["seeds"] for t in seed["trials"]] for study in studies]
    assert findings[0] == findings[1] and [method for method, _ in findings[0]] == ["none", "rewind"] * 2
    assert json.loads((tmp_path / "ray/results.json").read_text()) == studies[0]


def test_an_interrupted_comparison_goes_on_where_it_stopped(tmp_path, monkeypatch):
    tried, trial = [], TrainedRun.trial

    def stop_once(self, method):
        tried.append(method)
        if tried == ["none", "not"]:
            raise KeyboardInterrupt
        return trial(self, method)

    monkeypatch.setattr(TrainedRun, "trial", stop_once)
    options = {"out": tmp_path, "methods": ["none", "not"], "seeds": 1}
    with pytest.raises(KeyboardInterrupt):
        fedunlearn.compare(**options, settings=TINY)
    assert len(fedunlearn.compare(**options, settings=TINY).seeds[0].trials) == 2 and tried == ["none", "not", "not"]
    with pytest.raises(fedunlearn.Refused, match="rounds"):
        fedunlearn.compare(**options, settings=TINY | {"rounds": 5})


@pytest.mark.parametrize("scenario", ["rows", "class", "label-flip", "own-class"])
def test_each_scenario_has_a_target_that_retraining_removes(tmp_path, scenario):
    settings = TINY | {"scenario.name": scenario, "rounds": 8}
    (seed,) = fedunlearn.compare(EXPERIMENT, out=tmp_path, methods=["retrain", "pga"], seeds=1, settings=settings).seeds
    retrain, pga = seed.trials
    assert retrain.findings["kl"].value == 0 and seed.before.findings["lesson"].gap > 0
    assert (pga.error is None) == bool(retrain.receipts[0].target.whole_clients)


def test_shadow_runs_expose_what_retraining_hides(tmp_path):
    settings = TINY | {"rounds": 10, "data.clients": 2, "scenario.client": "1", "data.limit": 200, "local.epochs": 4}
    study = fedunlearn.compare(
        EXPERIMENT, out=tmp_path, methods=["none", "retrain"], seeds=1, settings=settings, shadows=6
    )
    unchanged, retrained = (trial.ulira_auc for trial in study.seeds[0].trials)
    assert unchanged > 0.6 > retrained


@pytest.fixture(scope="module")
def awkward_names(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("clients"), np.random.default_rng(0)
    for name in NAMES:
        x = rng.normal(size=(60, 6))
        np.savez(folder / f"{name}.npz", x=x, y=np.where(x[:, 5] > 0, "<b>yes", "@no"))
    settings = {"data.source": folder, "rounds": 4, "scenario.client": "plain", "scenario.name": "backdoor"}
    out = tmp_path_factory.mktemp("comparison")
    fedunlearn.compare(out=out, methods=["lmcleaner", "none"], seeds=2, settings=settings, engine="local")
    return out


def test_names_stay_text_in_csv(awkward_names):
    with (awkward_names / "results.csv").open(newline="", encoding="utf-8") as file:
        names = {row["of"] for row in csv.DictReader(file)}
    assert names == {"", "'=1+1", "'@no", "<b>yes", *NAMES[1:3]}


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_report_in_a_browser_on_a_laptop_on_a_phone_and_in_print(awkward_names):
    report, requests = (awkward_names / "report.html").as_uri(), []
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report, timeout=120_000)
        assert requests == [report] and page.title() == 'Forgetting client "plain"'
        assert set(NAMES[:3]) < set(page.get_by_role("rowheader").all_inner_texts())
        assert page.locator("img, b").count() == 0 and page.locator("figure svg").count() == 3
        for width, media in ((1280, "screen"), (360, "screen"), (700, "print")):
            page.set_viewport_size({"width": width, "height": 700})
            page.emulate_media(media=media)
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.locator("#verdict").bounding_box()["y"] < 200
            assert page.locator("figure svg").first.bounding_box()["width"] >= 300
