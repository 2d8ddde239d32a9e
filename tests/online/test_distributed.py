import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import fedunlearn


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    script, store = Path(__file__).with_name("two_ranks.py"), tmp_path_factory.mktemp("ranks") / "store"
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": str(Path(fedunlearn.__file__).parents[1]),
    }
    processes = [
        subprocess.Popen([sys.executable, script, store.as_uri(), rank], env=environment, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        return [json.loads(process.communicate(timeout=300)[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_request_on_one_rank_deletes_from_all(ranks, kind):
    first, second = (rank[kind] for rank in ranks)
    assert first["replay"] < 1e-4 and first["correct"] < 0.05
    assert [audit[:2] for audit in first["replay audit"]] == [["exact", [3, 5]]]
    for key in ("replay", "correct", "replay audit", "correct audit", "noisy"):
        assert first[key] == second[key]


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_every_rank_refuses_an_unknown_id_and_trains_on(ranks, kind):
    assert [rank[kind]["refused"] for rank in ranks] == [True, True]


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_close_serves_one_ranks_request_on_all_and_leaves_out_a_skipped_step(ranks, kind):
    for left, guarantee in (rank[kind]["closed"] for rank in ranks):
        assert left < 1e-4 and guarantee == "exact"


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_averaging_a_gradient_over_the_ranks_is_not_taken_for_an_edit(ranks, kind):
    assert [rank[kind]["edited"] for rank in ranks] == [False, False]


def test_a_rank_that_fails_alone_ends_its_futures_without_waiting_for_the_others(ranks):
    assert "without the other ranks" in ranks[0]["alone"]


def test_under_fsdp_each_rank_logs_only_its_shard(ranks):
    assert [rank["ddp"]["logged"] for rank in ranks] == [36, 36]
    assert [rank["fsdp"]["logged"] for rank in ranks] == [24, 12]
