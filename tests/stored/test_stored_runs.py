"""Run folders that released versions wrote."""

import subprocess
from pathlib import Path
from typing import get_args

import pytest

import fedunlearn
from fedunlearn.ledger.manifest import FORMAT
from fedunlearn.settings.definition import Settings

HERE = Path(__file__).parent


def test_every_format_has_a_run_of_each_strategy():
    strategies = set(get_args(Settings.model_fields["strategy"].annotation))
    assert {path.name.partition(".")[0] for path in (HERE / f"format-{FORMAT}").iterdir()} == strategies
    assert len(list(HERE.glob("format-*"))) == FORMAT


@pytest.mark.parametrize("archive", sorted(HERE.glob("format-*/*")), ids=lambda path: f"{path.parent.name}/{path.name}")
def test_it_opens_verifies_forgets_and_trains_on(archive, tmp_path):
    subprocess.run(["tar", "--extract", "--no-same-owner", "--file", archive, "--directory", tmp_path], check=True)
    run = fedunlearn.Run(tmp_path)
    before = run.verify()
    assert before.ok and before.receipts >= 1 and run.status().clients["0"] == "forgotten"
    assert run.predict("digits").shape == (1797, 10)
    receipt = run.forget("1")
    assert receipt.model_after != receipt.model_before and receipt.previous == before.head
    settings = run.folder.settings
    if settings.strategy != "purge":
        for request in run.folder.standing().in_force:
            if request.guarantee == "suppressed":
                run.restore(request.id)
        run.forget("2", method="retrain")
        fresh = settings.dotted() | {"exclude": "0,1,2", "rounds": 6}
        longer = fedunlearn.train(out=tmp_path, settings={"rounds": 6}).model().state_dict()
        wanted = fedunlearn.train(out=tmp_path.with_name(f"{tmp_path.name}-fresh"), settings=fresh).model().state_dict()
        # Not the same bytes, since another kind of processor may have drawn the stored initial weights.
        assert all(longer[name].allclose(tensor, atol=1e-3) for name, tensor in wanted.items())
    assert run.verify(head=before.head).ok
