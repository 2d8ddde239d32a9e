import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import Context, RecordDict

import fedunlearn
from fedunlearn import compute, limits
from fedunlearn.data.omitted import NOTHING
from fedunlearn.ledger.rounds import RoundLog
from fedunlearn.settings.definition import Settings, flatten
from fedunlearn.settings.loading import load
from simulations.demo import EXPERIMENT
from simulations.engines.local import local_grid
from simulations.holdings import Holdings
from strategies.averaging import Averaging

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


def test_forked_workers_share_the_work_and_give_the_same_bytes(train, forking):
    settings = {"model__name": "tests.models:Awkward", "local__train": "tests.models:say_where"}
    forked, alone = train(**settings), train(**settings, workers=1)
    processes = [{share.loss for share in RoundLog(run.folder).cohort(8).values()} for run in (forked, alone)]
    assert len(processes[0] - processes[1]) == 2 and processes[1] == {os.getpid() % 10**6}
    assert forked.forget("1", method="retrain").model_after == alone.forget("1", method="retrain").model_after


def test_a_connection_that_was_open_at_the_fork_can_still_be_closed(run, forking):
    ours, theirs = socket.socketpair()
    with local_grid(run.folder) as grid, theirs:
        Averaging(run.folder).run_round(grid, 9, RoundLog(run.folder).checkpoint(8))
        ours.close()
        theirs.settimeout(30)
        assert theirs.recv(1) == b""


def test_a_worker_lets_go_of_rows_past_its_share_of_memory(run, monkeypatch):
    def held(client):
        return holdings(run.folder.brief, Context(0, 0, {"client-id": client, "state": ""}, RecordDict(), {}), NOTHING)

    holdings = Holdings()
    first = held("0")
    assert held("1") is not None and held("0") is first
    monkeypatch.setattr(limits, "memory", lambda: 1000)
    assert held("2") is not None and held("0") is not first and held("0").train.x.equal(first.train.x)


@pytest.fixture
def troubled(client_files):
    """Settings for a federation in which one client hangs, one gives NaN, one is empty and one has a single row."""
    client_files("no rows", rows=0)
    client_files("=1+1", rows=1)
    folder = client_files("St. Mary's", "007", "hangs", "nan", "dies")
    for name, value in (("hangs", 7), ("dies", 8), ("nan", 9)):
        with_first_value(folder / f"{name}.npz", value)
    settings = {"data.source": str(folder), "model.name": "tests.models:Fragile", "data.test-share": 0.0}
    return settings | {"rounds": 1, "timeout": 4.0, "data.limit": 0}


def assert_went_on(run, tmp_path, *lost):
    reasons, status = {"hangs": "timeout", "nan": "diverged", "dies": "worker died"}, run.status()
    assert {reply.client: reasons[reply.client] in reply.reason for reply in status.dropped_replies} == dict.fromkeys(
        lost, True
    )
    settings = run.folder.settings.dotted() | {"exclude": "hangs,nan,dies", "timeout": 600}
    assert status.model_sha256 == fedunlearn.train(out=tmp_path / "without", settings=settings).model_sha256
    assert status.empty_clients == ("no rows",)


@pytest.mark.parametrize("engine", ["in this process", "forks", "ray"])
def test_a_client_that_hangs_dies_or_gives_nan_costs_only_its_own_reply(troubled, tmp_path, request, engine):
    if engine == "in this process":  # where a client's death is the server's
        run = fedunlearn.train(out=tmp_path / "run", settings=troubled | {"workers": 1, "exclude": "dies"})
        return assert_went_on(run, tmp_path, "hangs", "nan")
    if engine == "forks":
        request.getfixturevalue("forking")
        run = fedunlearn.train(out=tmp_path / "run", settings=troubled)
    else:
        flags = [f"--set={key}={value}" for key, value in troubled.items()]
        request.getfixturevalue("cli")("train", "--out", "run", *flags, "--engine", "ray")
        run = fedunlearn.Run(tmp_path / "run")
    return assert_went_on(run, tmp_path, "hangs", "nan", "dies")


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


def test_under_flwr_run_too_a_client_that_hangs_or_gives_nan_costs_only_its_own_reply(flwr_run, troubled, tmp_path):
    settings = troubled | {"demo": False, "scenario.name": "none", "exclude": "dies"}
    _, run = flwr_run("--run-config", " ".join(f"{key}={json.dumps(value)}" for key, value in settings.items()))
    assert_went_on(run, tmp_path, "hangs", "nan")


def test_a_gpu_is_chosen_for_a_large_model_and_a_run_keeps_its_device(train, monkeypatch):
    run = train(rounds=1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert [compute.chosen_device(Settings(), size) for size in (10**4, 10**7)] == ["cpu", "cuda"]
    assert compute.chosen_device(Settings(device="cpu"), 10**7) == "cpu"
    monkeypatch.setattr(compute, "GPU_PARAMETERS", 0)
    assert train(out=run.path, rounds=2, device="auto").folder.settings.device == "cpu"


def test_no_client_thread_outlives_training(train):
    before = set(threading.enumerate())
    train(rounds=1)
    assert set(threading.enumerate()) <= before
