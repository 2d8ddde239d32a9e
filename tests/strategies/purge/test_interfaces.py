"""PURGE through the commands, Ray, the service and Flower's own loop; and whether it learns."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord
from safetensors.torch import load_file

import fedunlearn
from fedunlearn.core.state_dicts import sha256
from fedunlearn.storage.folder import RunFolder
from fedunlearn.strategies.publishing import publish
from fedunlearn.strategies.purge.strategy import Distillation
from tests.nodes import Clients

DIGITS = Path(__file__).parents[3] / "simulations" / "experiments" / "purge-digits.toml"
TOKEN = "a-token-that-is-long-enough-for-an-operator"
TELLING = """
import inspect, os, pathlib
from tests.models import Awkward

def model():
    callers = {pathlib.Path(frame.filename).stem for frame in inspect.stack(0)}
    if {"student", "actors"} <= callers:
        pathlib.Path(__file__).with_name(f"{os.getpid()}.student").touch()
    return Awkward()
"""


def test_ray_trains_students_in_its_workers_to_the_same_bytes(cli, copy, purge_settings, tmp_path):
    (tmp_path / "telling.py").write_text(TELLING)
    settings = purge_settings | {"model.name": "telling:model", "workers": 2}
    flags = [f"--set={key}={value}" for key, value in settings.items()]
    status = cli("train", "--out", "ray", *flags, "--engine", "ray", "--json")
    assert status["model_sha256"] == copy().model_sha256
    assert len(list(tmp_path.glob("*.student"))) >= min(2, os.cpu_count())


def test_the_service_forgets_transfer_rows_and_serves_the_ensemble(copy, ids, without, spawn, wait_for):
    run = copy()
    process = spawn("serve", run.path, "--port", 0, env={"FEDUNLEARN_TOKEN": TOKEN})
    url = wait_for(lambda: re.search(r"http://[\d.]+:\d+", process.log.read_text()))[0]
    client = fedunlearn.Client(url, TOKEN)
    client.forget(transfer_rows=ids["transfer"][:3])
    assert client.forget("3").model_after == without("3", transfer_rows=ids["transfer"][:3]).model_sha256
    assert "3" not in client.status().details["student_of"]


def test_flowers_own_loop_can_drive_the_strategy(copy, tmp_path):
    reference = copy()
    folder = RunFolder.create(tmp_path / "flower", reference.folder.manifest)
    strategy = Distillation(folder)
    strategy.prepare()
    with folder.locked():
        strategy.start(Clients(folder), ArrayRecord(), num_rounds=strategy.progress()[1])
    assert fedunlearn.Run(folder.path).model_sha256 == reference.model_sha256


def test_export_writes_the_ensemble_as_one_module(copy, tmp_path):
    run, x = copy(), torch.rand(5, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    run.export(tmp_path / "ensemble.pt2")
    run.export(tmp_path / "ensemble.safetensors")
    exported = torch.export.load(tmp_path / "ensemble.pt2").module()
    np.testing.assert_allclose(exported(x).softmax(1).detach(), run.predict(x.numpy()), atol=1e-6)
    assert sha256(load_file(tmp_path / "ensemble.safetensors")) == sha256(run.model().state_dict()) == run.model_sha256


def test_recomputing_finds_a_student_that_was_not_really_retrained(copy, cli):
    run = copy()
    store = run.folder.store
    kept = {name: tensor.clone() for name, tensor in store.read(store.get("student", 1)).items()}
    run.forget("4")
    assert run.verify(recompute=True).ok
    publish(run.folder, [store.stage("student", 1, kept)])
    store.delete_unnamed()
    assert run.verify().ok
    assert "student 1 is not what its stored soft labels give" in cli("verify", run.path, "--recompute", code=1)


def test_clients_with_their_own_files_score_the_ensemble_and_may_delete_rows(purge, without, client_files, tmp_path):
    folder = client_files("St. Mary's", "=1+1", "Zürich", rows=80, ids=True)
    x = np.random.default_rng(0).normal(size=(200, 4))
    np.savez(tmp_path / "transfer.npz", x=x, id=[f"t{row}" for row in range(200)])
    settings = {"data__source": folder, "model__name": "mlp", "purge__transfer": "transfer.npz"}
    settings |= {"purge__teacher_epochs": 20, "purge__student_epochs": 20}
    run, rows = purge(**settings), ["r0", "r1", "r2"]
    assert run.status().accuracy > 0.85
    fresh = without(rows={"Zürich": rows}, transfer_rows=["t7"], **settings)
    np.savez(folder / "Zürich.npz", **{name: array[3:] for name, array in dict(np.load(folder / "Zürich.npz")).items()})
    (tmp_path / "transfer.npz").unlink()
    run.forget("Zürich", samples=rows)
    assert run.forget(transfer_rows="t7").model_after == fresh.model_sha256


@pytest.mark.parametrize("seed", [0, 1])
def test_the_corrections_help_skewed_clients(tmp_path, seed):
    def accuracy(name, **changes):
        settings = {"seed": seed, "data.alpha": 0.1, "purge.teacher-epochs": 30, "purge.student-epochs": 60} | changes
        return fedunlearn.train(DIGITS, out=tmp_path / name, settings=settings).status().accuracy

    assert accuracy("corrected") > accuracy("plain", **{"purge.corrections": False}) + 0.05
