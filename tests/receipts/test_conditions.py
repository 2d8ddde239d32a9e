"""A receipt says what its guarantee rests on."""

import json

import pytest

from fedunlearn.cli.receipt import show
from fedunlearn.system import compute
from tests.hospitals import PURGE, Hospitals


@pytest.mark.parametrize("settings", [{}, PURGE], ids=["fedavg", "purge"])
@pytest.mark.parametrize("same", [True, False])
def test_exact_says_when_another_processor_or_torch_did_part_of_the_work(tmp_path, monkeypatch, capsys, settings, same):
    run = Hospitals(tmp_path / "project", **settings).train()
    first = compute.machine(run.folder.settings)
    monkeypatch.setattr(compute, "_machine", lambda gpu: first if same else "some other kind, torch 9")
    receipt = run.forget("d", method=None if settings else "retrain")
    show(receipt, json=False)
    assert receipt.guarantee == "exact" and compute.machine(run.folder.settings) in receipt.computed_on
    assert (f"({first}; some other kind, torch 9)" in capsys.readouterr().out) != same


def test_other_vector_instructions_count_as_another_processor(run, cli):
    if "DEFAULT" in compute.machine(run.folder.settings):
        pytest.skip("this processor has no vector instructions to turn off")
    arguments = ("forget", run.path, "--client", "1", "--method", "retrain", "--json")
    receipt = cli(*arguments, env={"ATEN_CPU_CAPABILITY": "default"})
    assert "more than one kind of processor" in json.dumps(receipt["qualifications"])


def test_rows_of_a_client_that_a_correction_has_emptied_are_not_said_to_be_exactly_out(tmp_path):
    project = Hospitals(tmp_path / "project", ids=True)
    run = project.train()
    run.forget("e", samples=project.names("e", range(40)), replay=1)
    assert run.forget("e").guarantee == "approximate"


def test_a_suppression_says_what_its_epsilon_covers(run, capsys):
    show(run.forget(label=7), json=False)
    assert "given the feature extractor" in capsys.readouterr().out
