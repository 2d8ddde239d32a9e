"""The example app under a real `flwr run`."""

import importlib
import shutil
import subprocess
import sys

from safetensors.torch import load_file

import fedunlearn
from fedunlearn.storage.folder import is_run
from tests.source import ROOT

EXAMPLE = ROOT / "examples" / "flower-app"


def test_the_quickstart_app_forgets_its_poisoner_under_a_real_flwr_run(tmp_path, wait_for, monkeypatch, cli):
    assert sum(path.read_text().count("  # added") for path in EXAMPLE.glob("*/*.py")) == 4
    project, out = shutil.copytree(EXAMPLE, tmp_path / "app"), tmp_path / "run"
    monkeypatch.syspath_prepend(project)
    task = importlib.import_module("quickstart.task")

    def score():
        run.export(tmp_path / "m.safetensors")
        (net := task.make_net()).load_state_dict(load_file(tmp_path / "m.safetensors"))
        return task.score(net)

    command = [sys.executable, "-m", "fedunlearn.simulations.quiet_flwr", "run", ".", "--stream"]
    command += ["--run-config", f"out='{out}' serve='127.0.0.1:0'", "--federation-config", "num-supernodes=5"]
    with subprocess.Popen(command, cwd=project) as flwr:
        try:
            wait_for(lambda: flwr.poll() is not None or (is_run(out) and fedunlearn.Run(out).status().rounds == 20))
            run = fedunlearn.Run(out)
            before, receipt = score(), run.forget("3")
        finally:
            flwr.terminate()
    after = score()
    assert receipt.details["checked"] and before["backdoor"] > 0.5 and after["backdoor"] < 0.05
    assert after["accuracy"] > before["accuracy"] - 0.03
    wait_for(lambda: not run.folder.is_locked())
    again = cli("forget", out, "--client", "1", "--method", "retrain", "--app", project, "--json")
    assert again["guarantee"] == "exact" and again["model_after"] == run.model_sha256 and score()["backdoor"] < 0.05
