"""Input past a limit is refused before it is read, and a full disk loses nothing."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import zipfile

import pytest

import fedunlearn
from fedunlearn.core.limits import MAX_IDS
from fedunlearn.standalone import resources
from fedunlearn.storage.rounds import RoundLog
from tests.conftest import SMALL

CAPPED = """
import json, resource, sys
from fedunlearn.cli import main
import simulations.training
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**31, used + 2**31))
for command in json.loads(sys.argv[1]):
    sys.argv[1:] = command
    try:
        main()
    except SystemExit as end:
        print(f"exit {end.code}", file=sys.stderr)
"""


def test_what_is_too_large_is_refused_under_a_cap_on_memory(run, tmp_path, snapshot):
    for name in ("huge.csv", "huge.toml", "huge.txt", "huge.json"):
        with (tmp_path / name).open("wb") as sparse:
            sparse.truncate(resources.memory() + 1)
    (tmp_path / "many.txt").write_text("1\n" * (MAX_IDS + 1))
    with zipfile.ZipFile(tmp_path / "bomb.npz", "w") as bomb:
        bomb.writestr("x.npy", b"")
        bomb.filelist[0].file_size = 2**50
    new, forget = ["train", "--out", "new"], ["forget", str(run.path), "--client", "1", "--samples"]
    cases = {
        "reading": [*new, "--set", "data.source=huge.csv"],
        "unpacking": [*new, "--set", "data.source=bomb.npz"],
        "16 MiB": [*new, "huge.toml"],
        "1000000": [*new, "--set", "data.clients=1000001"],
        "values": [*new, "--set", "data.shape=9999999,9999999"],
        "64 MiB": [*forget, "huge.txt"],
        "1,000,000 rows": [*forget, "many.txt"],
        "128 MiB": ["verify", "huge.json", "--public-key", str(run.path / "public-key.pem")],
    }
    before, commands = snapshot(run.path), json.dumps(list(cases.values()))
    said = subprocess.run([sys.executable, "-c", CAPPED, commands], cwd=tmp_path, capture_output=True, text=True).stderr
    answers = said.split("exit 2\n")
    assert [cause for cause, answer in zip(cases, answers, strict=False) if cause in answer] == list(cases), said
    assert snapshot(run.path) == before and not (tmp_path / "new").exists()


def test_a_round_that_cannot_fit_in_memory_is_refused_before_the_run_is_made(train, tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "memory", lambda: 500_000)
    with pytest.raises(fedunlearn.Refused, match=r"a round of 5 clients .* Lower fraction"):
        train(out=tmp_path / "new", strategy="fedmedian")
    assert not (tmp_path / "new").exists() and train(strategy="fedmedian", fraction=0.4, rounds=1).status().rounds == 1
    assert train(rounds=1).status().rounds == 1  # an average needs only the sum


@pytest.mark.parametrize("precision", ["int8", "float32"])
def test_the_size_of_the_log_is_foreseen(train, precision):
    run = train(log__precision=precision)
    stored = sum(path.stat().st_size for path in run.folder.store.folder.iterdir())
    assert 8 * RoundLog(run.folder).round_bytes(5) == pytest.approx(stored, rel=0.1)


@pytest.fixture
def small_disk(tmp_path):
    """A real file system, and a function that resizes it."""
    (disk := tmp_path / "disk").mkdir()
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk]).returncode:
        pytest.skip("needs the right to mount a file system")
    yield disk, lambda size: subprocess.run(["mount", "-o", f"remount,size={size}", disk], check=True)
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_disk_that_is_too_small_is_warned_of_and_loses_nothing(small_disk, run, caplog):
    disk, resize = small_disk
    with pytest.raises((OSError, sqlite3.OperationalError), match=r"No space|full"):
        fedunlearn.train(out=disk / "run", settings=SMALL)
    assert "need about 2.5 MB of disk" in caplog.text and 0 < fedunlearn.Run(disk / "run").status().rounds < 8
    resize("1800k")
    cramped = fedunlearn.train(out=disk / "run")
    assert cramped.model_sha256 == run.model_sha256
    with pytest.raises((OSError, sqlite3.OperationalError), match=r"No space|full"):
        cramped.forget("1")
    assert cramped.status().clients["1"] == "barred" and cramped.verify().ok and shutil.disk_usage(disk).free > 10**5
    resize("8m")
    caplog.clear()
    assert cramped.forget("1").model_after == run.forget("1").model_after
    fedunlearn.train(out=disk / "run", settings={"rounds": 9})
    assert "of disk" not in caplog.text
