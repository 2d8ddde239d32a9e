import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fedunlearn
from fedunlearn.simulations.audit.reference_models import ReferenceModels
from fedunlearn.simulations.audit.retraining import Retrainer
from fedunlearn.simulations.audit.splits import EvalSplits
from fedunlearn.simulations.backends.local import LocalBackend
from fedunlearn.simulations.demo import EXPERIMENT
from fedunlearn.storage.request import Target
from fedunlearn.strategies.loop import Loop

TARGETS = [Target(clients=["3"])]


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory):
    return fedunlearn.train(EXPERIMENT, out=tmp_path_factory.mktemp("run"), settings={"data.clients": 5, "rounds": 15})


def test_an_unchanged_and_a_wrecked_model_are_flagged_and_a_second_retrain_passes(poisoned):
    retrainer = Retrainer(poisoned.folder)
    references = ReferenceModels(retrainer, EvalSplits(poisoned.folder, TARGETS), poisoned.model())
    wrecked = poisoned.model()
    torch.nn.init.zeros_(wrecked[1].weight)
    unchanged, broken, second = (
        references.judge("", model) for model in (poisoned.model(), wrecked, retrainer.train(TARGETS, order_seed=99))
    )
    assert unchanged.findings["lesson"].verdict == unchanged.verdict == "outside the noise"
    assert broken.findings["test_accuracy"].verdict == broken.verdict == "outside the noise"
    assert second.findings["lesson"].verdict == second.verdict == "within the noise"
    assert unchanged.findings["relearning_steps"].value == 0 < second.findings["relearning_steps"].value
    assert 0 < second.findings["kl"].noise < second.independent_noise < unchanged.independent_kl


def test_the_command_flags_a_suppression_and_keeps_nothing(poisoned, cli, tmp_path, snapshot):
    run = fedunlearn.Run(shutil.copytree(poisoned.path, tmp_path / "run"))
    assert "nothing to audit" in cli("audit", run.path, code=2)
    run.forget(label=5)
    files, scratch = snapshot(run.path), tmp_path / "scratch"
    scratch.mkdir()
    found = cli("audit", run.path, "--report", "r.html", "--json", env={"TMPDIR": str(scratch)})
    assert found["findings"]["forgotten_accuracy"]["verdict"] == "within the noise"  # the mask looks like forgetting
    assert found["findings"]["relearning_steps"]["verdict"] == found["verdict"] == "outside the noise"
    assert snapshot(run.path) == files and not snapshot(scratch) and "fedup" in (tmp_path / "r.html").read_text()


def test_where_the_target_left_no_mark_the_audit_cannot_tell(train):
    run = train(data__clients=10, fraction=0.1, rounds=3)
    idle = next(
        client for client in run.status().clients if not run.forget(client, dry_run=True).details["rounds_touched"]
    )
    run.forget(idle)
    (seed,) = run.audit().seeds
    assert seed.trials[0].verdict == "cannot tell" and not seed.took_hold


def test_an_audit_works_after_the_clients_file_is_deleted(train, client_files):
    folder = client_files("a", "b", "Paris, Texas")
    run = train(data__source=folder, rounds=3)
    run.forget("Paris, Texas", method="retrain")
    (folder / "Paris, Texas.npz").unlink()
    study = run.audit()
    assert study.seeds[0].trials[0].findings["kl"].value == 0 and "has been deleted" in study.notes[0]


def test_a_deployed_run_gets_only_what_its_sites_computed(run, as_deployed):
    receipt = run.forget("1", replay=2)
    as_deployed(run)
    found = run.audit()
    assert found.checks[receipt.id]["loss_ratio"] == receipt.details["loss_ratio"] and "only what" in found.note


def test_a_running_server_has_its_sites_score_the_served_model(train, client_files, wait_for, as_deployed):
    run = train(data__source=client_files("a", "b", "c", rows=100))
    run.forget("a", replay=0)
    as_deployed(run)
    assert run.audit().accuracy is None
    with ThreadPoolExecutor() as pool, run.folder.locked(), LocalBackend(run.folder) as backend:
        found, loop = pool.submit(run.audit), Loop(run.folder, backend)
        wait_for(lambda: loop.serve() or found.done())
    assert found.result().accuracy > 0.8
