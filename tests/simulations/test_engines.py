import re
import shutil
import subprocess
import sys
import threading
import tomllib
from pathlib import Path

import numpy as np
import pytest

import fedunlearn
from fedunlearn.settings.definition import Settings, flatten
from fedunlearn.settings.loading import load
from simulations.demo import EXPERIMENT

ROOT = Path(__file__).parents[2]


def with_first_value(path, value):
    arrays = dict(np.load(path))
    arrays["x"][:, 0] = value
    np.savez(path, **arrays)


def test_ray_gives_the_same_bytes_for_training_and_for_erasure(train, cli, small_flags, tmp_path):
    flags = ["--set", "model.name=tests.models:Awkward", "--set", "fraction=0.8", "--engine", "ray", "--json"]
    local = train(model__name="tests.models:Awkward", fraction=0.8)
    assert cli("train", "--out", "ray", *small_flags, *flags)["model_sha256"] == local.model_sha256
    assert (
        cli("forget", "ray", "--client", 1, "--engine", "ray", "--json")["model_after"] == local.forget(1).model_after
    )


def test_a_client_that_kills_its_ray_worker_costs_only_its_own_reply(train, cli, client_files, small_flags):
    folder = client_files("a", "b", "c", "d", "e")
    with_first_value(folder / "c.npz", 8)
    flags = [f"--set={item}" for item in (f"data.source={folder}", "model.name=tests.models:Fragile", "rounds=1")]
    status = cli("train", "--out", "ray", *small_flags, *flags, "--engine", "ray", "--json")
    assert status["dropped_replies"] == [{"round": 1, "client": "c", "reason": "its worker died"}]
    reference = train(data__source=folder, model__name="tests.models:Fragile", rounds=1, exclude="c")
    assert status["model_sha256"] == reference.model_sha256


def test_a_round_goes_on_without_a_client_that_hangs(train, client_files):
    folder = client_files("a", "b", "c")
    with_first_value(folder / "b.npz", 7)
    settings = {"data__source": folder, "model__name": "tests.models:Fragile", "rounds": 1}
    status = train(**settings, timeout=3).status()
    assert [(reply.client, "timeout" in reply.reason) for reply in status.dropped_replies] == [("b", True)]
    assert status.model_sha256 == train(**settings, exclude="b").model_sha256


def test_flowers_run_config_declares_every_setting_with_the_demos_value():
    declared = flatten(tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"])
    demo = load(EXPERIMENT, {}, None, ROOT).settings.dotted()
    assert {key: declared.get(key) for key in Settings().dotted()} == demo


@pytest.fixture
def flwr_run(tmp_path):
    """A real `flwr run .` in a copy of the project."""
    project = tmp_path / "project"
    for name in ("fedunlearn", "strategies", "clients", "simulations"):
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", project)

    def flwr_run(*arguments):
        command = [sys.executable, "-m", "simulations.quiet_flwr", "run", ".", "--stream", *arguments]
        done = subprocess.run(command, cwd=project, capture_output=True, text=True)
        assert done.stdout.endswith("finished:completed\n"), done.stdout + done.stderr
        return done.stdout, fedunlearn.Run(re.search(r"(?:are|is) in (/\S+)", done.stdout)[1])

    return flwr_run


def test_a_bare_flwr_run_is_the_demo(flwr_run, cli, tmp_path):
    output, run = flwr_run()
    report = cli("demo", "--out", "demo")
    assert run.model_sha256 == fedunlearn.Run(tmp_path / "demo").model_sha256
    rows = [re.findall(r"^(\w+)[\w ]* ([\d.]+)% +([\d.]+)%", text, re.MULTILINE) for text in (output, report)]
    assert rows[0] == rows[1]
    backdoor = {name: float(success) for name, _, success in rows[0]}
    assert backdoor["before"] > 40 and abs(backdoor["after"] - backdoor["retraining"]) <= 2


def test_run_config_changes_it_and_many_clients_pack_onto_three_nodes(flwr_run, tmp_path):
    _, run = flwr_run(
        *("--run-config", "demo=false rounds=2 data.clients=50 fraction=0.5 model.name='cnn'"),
        *("--federation-config", "num-supernodes=3 client-resources-num-cpus=1"),
    )
    settings = {"rounds": 2, "data.clients": 50, "fraction": 0.5, "model.name": "cnn"}
    assert run.model_sha256 == fedunlearn.train(EXPERIMENT, out=tmp_path / "local", settings=settings).model_sha256


def test_no_client_thread_outlives_training(train):
    before = set(threading.enumerate())
    train(rounds=1)
    assert set(threading.enumerate()) <= before
