"""A project with a tiny encoder, whose run was trained when the adapters were not peft's. It keeps its predictions."""

import numpy as np
import pytest
import torch

import fedunlearn
from fedunlearn.models import tuning
from fedunlearn.standalone import hub
from tests.stored.archives import extract

pytest.importorskip("peft")


def test_it_predicts_as_it_did_exports_and_forgets(tmp_path):
    extract("projects-2/adapters.tar.xz", tmp_path)
    run, rows = fedunlearn.Run(tmp_path / "run"), tmp_path / "reviews.csv"
    assert np.allclose(run.predict(rows), np.load(tmp_path / "predicted.npy"), atol=1e-5)
    run.export(tmp_path / "model.pt2")
    ids = torch.from_numpy(hub.token_ids(str(tmp_path / "bert"), ["the film", "superb"], 16))
    exported = torch.export.load(tmp_path / "model.pt2").module()(ids).softmax(1).detach()
    assert np.allclose(exported, run.predict(["the film", "superb"]), atol=1e-5)
    encoder = run.model().encoder
    wanted = encoder(ids)
    assert not tuning.adapters(tuning.merged(encoder.body)) and torch.allclose(encoder(ids), wanted, atol=1e-5)
    assert run.forget("1", replay=1).details["probed"] and run.forget("2", method="retrain").guarantee == "exact"
    fresh = fedunlearn.train(tmp_path / "experiment.toml", out=tmp_path / "fresh", settings={"exclude": "1,2"})
    assert np.allclose(run.predict(rows), fresh.predict(rows), atol=1e-4) and run.verify().ok
    assert any("lora_A" in name for name in fresh.model().state_dict())
