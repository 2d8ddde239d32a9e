import hashlib
import json
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import threading
import tomllib
from concurrent.futures import wait
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

import fedunlearn
import tests.models
from fedunlearn.core.omitted import NOTHING
from fedunlearn.methods.purge.learner import Learner
from fedunlearn.settings.definition import Settings, dotted
from fedunlearn.settings.loading import load, parse
from fedunlearn.simulations import flower_config
from fedunlearn.simulations.backends import pool
from fedunlearn.simulations.backends.pool import WorkerPool
from fedunlearn.simulations.backends.worker import Worker
from fedunlearn.simulations.data_cache import DataCache
from fedunlearn.simulations.demo import EXPERIMENT
from fedunlearn.standalone import resources
from fedunlearn.storage.rounds import RoundLog
from fedunlearn.system import background, compute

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


@pytest.mark.parametrize("threads", [0, 1], ids=["forked", "beside another thread"])
def test_a_pool_shares_the_work_and_gives_the_same_bytes(train, pooling, monkeypatch, threads, wait_for):
    monkeypatch.setattr(pool, "can_fork", lambda: not threads)
    ready = WorkerPool.ready.fget
    monkeypatch.setattr(WorkerPool, "ready", property(lambda self: wait_for(lambda: ready(self))))
    settings = {"model__name": "tests.models:Awkward", "local__train": "tests.models:say_where"}
    pooled, alone = train(**settings), train(**settings, workers=1)
    logs = RoundLog(pooled.folder), RoundLog(alone.folder)
    processes = [{stats.loss for n in range(1, 9) for stats in log.cohort(n).values()} for log in logs]
    assert len(processes[0] - processes[1]) == 2 and processes[1] == {os.getpid() % 10**6}
    assert pooled.forget("1", method="retrain").model_after == alone.forget("1", method="retrain").model_after
    assert not multiprocessing.active_children()


def test_a_process_with_another_thread_is_not_forked(run, pooling):
    stop = threading.Event()
    (thread := threading.Thread(target=stop.wait)).start()
    try:
        with closing(WorkerPool(Worker(), 2, run.folder.config)) as started:
            assert not started.forked
    finally:
        stop.set()
        thread.join()


def test_code_that_a_new_interpreter_cannot_import_stays_in_this_process(train, pooling, monkeypatch):
    monkeypatch.setattr(pool, "can_fork", lambda: False)
    ready = WorkerPool.ready.fget
    monkeypatch.setattr(WorkerPool, "ready", property(lambda self: wait(self._started) and ready(self)))
    monkeypatch.setitem(sys.modules, "in_a_notebook", tests.models)
    assert (
        train(model__name="in_a_notebook:tiny").model_sha256
        == train(model__name="tests.models:tiny", workers=1).model_sha256
    )


def test_teachers_and_students_run_in_other_processes_and_give_the_same_bytes(train, pooling, monkeypatch, tmp_path):
    def fit(learner, *arguments):
        (tmp_path / f"{learner._role} {os.getpid()}").touch()
        real(learner, *arguments)

    real, settings = Learner.fit, {"strategy": "purge", "purge__teacher_epochs": 9, "purge__student_epochs": 9}
    alone = train(**settings, workers=1)
    monkeypatch.setattr(pool, "can_fork", lambda: True)  # only a fork has the patch
    monkeypatch.setattr(Learner, "fit", fit)
    assert train(**settings).model_sha256 == alone.model_sha256
    for role in ("teacher", "student"):
        assert len({path.name for path in tmp_path.glob(f"{role} *")} - {f"{role} {os.getpid()}"}) == 2


def test_a_worker_lets_go_of_rows_past_its_share_of_memory(run, monkeypatch):
    def held(client):
        return holdings.get(run.folder.config, client, Path(), NOTHING)

    holdings = DataCache()
    first = held("0")
    assert held("1") is not None and held("0") is first
    monkeypatch.setattr(resources, "memory", lambda: 1000)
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
        request.getfixturevalue("pooling")
        request.getfixturevalue("monkeypatch").setattr(pool, "can_fork", lambda: True)
        run = fedunlearn.train(out=tmp_path / "run", settings=troubled)
    else:
        flags = [f"--set={key}={value}" for key, value in troubled.items()]
        request.getfixturevalue("cli")("train", "--out", "run", *flags, "--engine", "ray")
        run = fedunlearn.Run(tmp_path / "run")
    return assert_went_on(run, tmp_path, "hangs", "nan", "dies")


def test_flowers_run_config_declares_every_setting_with_the_demos_value():
    text = (ROOT / "pyproject.toml").read_text()
    assert flower_config.updated(text) == text, "run `make settings`"
    declared = dotted(tomllib.loads(text)["tool"]["flwr"]["app"]["config"])
    assert parse({key: declared[key] for key in Settings().dotted()}) == load(EXPERIMENT, {}, None, ROOT).settings


@pytest.fixture
def flwr_run(tmp_path):
    """A real `flwr run .` in a copy of the project."""
    project = tmp_path / "project"
    for name in ("fedunlearn", "strategies", "clients", "simulations"):
        shutil.copytree(ROOT / name, project / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", project)

    def flwr_run(*arguments):
        command = [sys.executable, "-m", "fedunlearn.simulations.quiet_flwr", "run", ".", "--stream", *arguments]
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
        *("--run-config", "demo=false rounds=2 data.clients=50 fraction=0.5 model.name='cnn' hooks.tensorboard=true"),
        *("--federation-config", "num-supernodes=3 client-resources-num-cpus=1"),
    )
    settings = {"rounds": 2, "data.clients": 50, "fraction": 0.5, "model.name": "cnn"}
    assert run.model_sha256 == fedunlearn.train(EXPERIMENT, out=tmp_path / "local", settings=settings).model_sha256
    assert any(b"loss" in file.read_bytes() for file in (run.path / "tensorboard").iterdir())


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


def test_a_process_is_not_forked_while_a_thread_outside_python_still_runs(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    monkeypatch.setattr(background, "MAX_WAIT_SECONDS", 0.05)
    (busy := threading.Thread(target=hashlib.pbkdf2_hmac, args=("sha256", b"", b"", 3_000_000))).start()
    assert not background.can_fork()
    busy.join()
