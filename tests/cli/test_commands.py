import csv
import os
import pty
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fedunlearn
from fedunlearn.core.state_dicts import sha256


def test_train_forget_and_status_print_the_documented_json(cli, small_flags, run):
    trained = cli("train", "--out", "r", *small_flags, "--json")
    assert (trained["rounds"], trained["model_sha256"], trained["requests"]) == (8, run.model_sha256, [])
    receipt = cli("forget", "r", "--client", "1", "--client", "2", "--json")
    assert receipt["target"] == {"clients": ["1", "2"]} and receipt["model_before"] == run.model_sha256
    assert {"id", "state", "method", "guarantee", "seconds", "client_rounds", "details", "previous"} < set(receipt)
    status = cli("status", "r", "--json")
    assert (status["model_sha256"], status["requests"]) == (receipt["model_after"], [receipt])
    assert status["clients"] == {"0": "active", "1": "forgotten", "2": "forgotten", "3": "active", "4": "active"}
    assert "forgotten  1, 2" in cli("status", "r")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("forget copied --client 11", 'no client "11" in this run. Did you mean "1"?'),
        ("forget copied" + "".join(f" --client {n}" for n in range(5)), "no client with data would be left"),
        ("forget copied", "name one thing to forget"),
        ("forget copied --client 1 --method lmcleener", 'Did you mean "lmcleaner"?'),
        ("forget copied --client 1 --replay -1", "replay"),
        ("forget nowhere --client 1", "nowhere is not a run folder"),
        ("train --out copied --set local.lr=0.5", "local.lr (0.1 to 0.5)"),
        ("train --out copied --set rounds=2", "already trained 8"),
        ("train --out new --set local.lrr=1", 'unknown setting "local.lrr". Did you mean "local.lr"?'),
        ("train --out new --set rounds=many", "\"rounds\" cannot be 'many'"),
        ("train --out new --set exclude=77", 'exclude names "77"'),
        ("train missing.toml --out new", "missing.toml"),
        ("train --out new --set data.source=missing.npz", "missing.npz"),
        ("train --out new --set model.name=tests.models:too_narrow", "does not fit the data"),
        ("train --out new --set model.name=tests.models:too_few_classes", "10 classes need logits of shape (2, 10)"),
        ("train --out new --engine spark", 'unknown engine "spark"'),
        ("predict copied missing.npz --out p.npy", "missing.npz"),
        ("export copied model.onnx", "must end in"),
    ],
)
def test_bad_input_exits_with_2_names_the_cause_and_changes_nothing(
    run, tmp_path, snapshot, monkeypatch, capsys, arguments, message
):
    from fedunlearn import cli

    before = snapshot(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["fedunlearn", *arguments.split()])
    monkeypatch.setattr(cli, "log_to_stderr", lambda: None)
    with pytest.raises(SystemExit) as stop:
        cli.main()
    assert stop.value.code == 2 and message in capsys.readouterr().err
    assert snapshot(tmp_path) == before and not (tmp_path / "new").exists()


def test_paths_and_modules_resolve_from_the_experiments_folder(cli, client_files, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    client_files("a", "007").rename(project / "sites")
    (project / "net.py").write_text("import torch\nprint('noise')\ndef make():\n    return torch.nn.Linear(4, 2)\n")
    (project / "e.toml").write_text('rounds = 20\n[data]\nsource = "sites"\n[model]\nname = "net:make"\n')
    status = cli("train", "project/e.toml", "--out", "r", "--set", "local.lr=0.5", "--json")
    assert list(status["clients"]) == ["007", "a"] and status["accuracy"] > 0.8
    np.savez(tmp_path / "new.npz", x=np.array([[3, 0, 0, 0], [-3, 0, 0, 0]], np.float64))
    cli("predict", "r", "new.npz", "--out", "p.csv")
    header, *rows = csv.reader((tmp_path / "p.csv").read_text().splitlines())
    assert (header, [row[0] for row in rows]) == (["prediction", "sick", "well"], ["sick", "well"])


def test_predictions_and_both_exports_are_the_served_model(train, tmp_path):
    run = train(model__name="tests.models:Awkward", rounds=3)
    run.forget("1")
    x = np.random.default_rng(0).random((5, 1, 8, 8), np.float32)
    run.predict(x, tmp_path / "p.npy")
    probabilities = np.load(tmp_path / "p.npy")
    assert (probabilities.dtype, probabilities.shape) == (np.float32, (5, 10))
    for name in ("m.safetensors", "m.pt2"):
        run.export(tmp_path / name)
    assert sha256(load_file(tmp_path / "m.safetensors")) == run.model_sha256
    program = torch.export.load(tmp_path / "m.pt2").module()
    for rows in (1, 5):
        np.testing.assert_allclose(program(torch.tensor(x[:rows])).softmax(1).detach(), probabilities[:rows], atol=1e-6)


def test_on_a_terminal_forget_asks_first(run):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"n\n")
    done = subprocess.run(["fedunlearn", "forget", run.path, "--client", "1"], stdin=terminal, capture_output=True)
    assert b'Erase client "1" with lmcleaner?' in done.stderr and done.returncode == 1
    assert run.status().requests == []


def test_the_core_and_status_need_neither_flower_ray_nor_torch(run):
    script = "import sys; from fedunlearn.cli.runs import status; status(sys.argv[1]); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script, run.path], text=True).split()
    assert fedunlearn.__name__ in imported and {"flwr", "ray", "torch"}.isdisjoint(imported)
