"""A library call leaves its caller's process as it found it, and a project's names are its own."""

import os
import subprocess
import sys
import threading
from types import ModuleType, SimpleNamespace

import pytest
import torch

import fedunlearn
from fedunlearn.system import compute, processes

MODEL = "from torch import nn\nfrom width import WIDTH\n\ndef make():\n    return nn.Sequential({})\n"
LAYERS = "nn.Flatten(), nn.Linear(64, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 10)"


def project(folder, width):
    folder.mkdir()
    (folder / "model.py").write_text(MODEL.format(LAYERS))
    (folder / "width.py").write_text(f"WIDTH = {width}")
    settings = {"model.name": "model:make", "rounds": 3, "data.limit": 300, "data.clients": 4}
    return fedunlearn.train(out=folder / "run", settings=settings, home=folder)


def state():
    switches = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled()
    return switches, set(threading.enumerate()), dict(os.environ), list(sys.path), torch.get_rng_state().tolist()


def test_training_and_forgetting_change_no_switch_thread_or_allocator(tmp_path, pooling, monkeypatch):
    calls, libc = [], processes._libc
    monkeypatch.setattr(processes, "_libc", SimpleNamespace(prctl=libc.prctl, mallopt=lambda *a: calls.append(a)))
    project(tmp_path / "first", 5).forget(label=1)  # so that the imports are done, which set variables of their own
    before = state()
    run = project(tmp_path / "second", 5)
    run.forget("1")
    run.forget(label=1)
    run.predict("digits")
    assert state() == before and not calls


def test_the_gpus_deterministic_switch_is_put_back(monkeypatch):
    monkeypatch.delenv(compute.CUBLAS, raising=False)
    with compute.reproducible(SimpleNamespace(device="cuda", threads=1)):
        assert torch.are_deterministic_algorithms_enabled() and compute.CUBLAS in os.environ
    assert not torch.are_deterministic_algorithms_enabled() and compute.CUBLAS not in os.environ


@pytest.mark.parametrize("own", [None, ModuleType("model")], ids=["none", "its own"])
def test_two_projects_and_the_caller_may_each_have_a_model_module(tmp_path, monkeypatch, own):
    if own:
        monkeypatch.setitem(sys.modules, "model", own)
    runs = project(tmp_path / "narrow", 3), project(tmp_path / "wide", 7)
    assert [run.forget("1").state for run in runs] == ["done", "done"]
    assert [run.model()[1].out_features for run in runs] == [3, 7]
    assert sys.modules.get("model") is own and "width" not in sys.modules


SCRIPT = """
import fedunlearn, strategies, simulations
from clients import hospital
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp

run = fedunlearn.train(out="run", settings={"model.name": "clients.hospital:make", "rounds": 3, "data.limit": 300})
assert run.forget("1").state == "done" and type(run.model()) is hospital.Net
fedunlearn.wrap(strategies.FedAvg(), "wrapped"), fedunlearn.identify(ClientApp())
assert simulations.MINE
"""


def test_a_project_with_its_own_strategies_simulations_and_clients(tmp_path):
    (tmp_path / "clients").mkdir()
    (tmp_path / "clients/hospital.py").write_text(
        "from torch import nn\n\nclass Net(nn.Sequential): ...\n\n"
        "def make():\n    return Net(nn.Flatten(), nn.Linear(64, 10))\n"
    )
    (tmp_path / "strategies.py").write_text("from flwr.serverapp.strategy import FedAvg")
    (tmp_path / "simulations.py").write_text("MINE = True")
    (tmp_path / "script.py").write_text(SCRIPT)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}  # it names the checkout
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
