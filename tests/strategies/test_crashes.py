import errno
import os
import shutil
import signal

import pytest

import fedunlearn
from fedunlearn.storage import disk, receipts
from fedunlearn.storage.folder import RunFolder, is_run
from fedunlearn.storage.forget_request import ForgetRequest
from fedunlearn.storage.requests import Requests
from fedunlearn.storage.store import Store
from fedunlearn.strategies import pipeline
from tests import forked

# Where to die: a function, and after which of its calls.
STEPS = {
    "marked as running": (Requests, "save", 1),
    "first file staged": (disk, "write_tensors", 1),
    "in the sweep": (disk, "write_tensors", 7),
    "inside the publishing transaction": (Store, "replace", 1),
    "published": (pipeline, "_publish", 1),
    "halfway through scrubbing": (os, "unlink", 5),
    "scrubbed": (RunFolder, "drop_site", 1),
    "signed but not saved": (receipts, "sign", 1),
    "inside the closing transaction": (Requests, "save", 3),
}


def die_at(step, path, request_id):
    owner, name, calls = STEPS[step]
    real, results = getattr(owner, name), []

    def fatal(*arguments, **options):
        results.append(real(*arguments, **options))
        if len(results) == calls:
            os.kill(os.getpid(), signal.SIGKILL)
        return results[-1]

    setattr(owner, name, fatal)
    fedunlearn.Run(path).wait(request_id)


@pytest.mark.parametrize("step", STEPS)
def test_a_kill_at_any_step_of_an_erasure_ends_in_the_same_one_receipt(run, tmp_path, step):
    expected = fedunlearn.Run(shutil.copytree(run.path, tmp_path / "unbroken")).forget("1")
    old = {artefact.file for artefact in run.folder.store.all() if artefact.key != "0"}
    request = run.submit(ForgetRequest(clients=["1"]))
    process = forked.CONTEXT.Process(target=die_at, args=(step, run.path, request.id))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert run.model_sha256 in (expected.model_before, expected.model_after) and run.verify().ok
    receipt = run.wait(request.id)
    assert (receipt.model_before, receipt.model_after) == (expected.model_before, expected.model_after)
    assert run.status().requests == [receipt] and run.verify().ok
    assert old.isdisjoint(path.name for path in run.folder.store.folder.iterdir()) and not run.folder.store.strays()


def test_a_killed_run_resumes_to_the_same_bytes(train, spawn, cli, wait_for, small_flags, tmp_path):
    out, flags = tmp_path / "killed", [*small_flags, "--set", "rounds=60", "--set", "model.name=tests.models:Awkward"]
    process = spawn("train", "--out", out, *flags)
    wait_for(lambda: is_run(out) and fedunlearn.Run(out).status().rounds >= 2)
    process.kill()
    process.wait()
    assert fedunlearn.Run(out).status().rounds < 60
    resumed = cli("train", "--out", out, "--json")
    assert resumed["model_sha256"] == train(rounds=60, model__name="tests.models:Awkward").model_sha256


def test_a_full_disk_loses_nothing(train, run, tmp_path, monkeypatch):
    def fill_after(writes):
        left = iter(range(writes))

        def sync(path):
            if next(left, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")
            real(path)

        monkeypatch.setattr(disk, "sync", sync)

    real, out = disk.sync, tmp_path / "full"
    for writes in (1, 20):  # while the folder is being made, and in a round
        fill_after(writes)
        with pytest.raises(OSError, match="No space"):
            train(out=out)
    monkeypatch.undo()
    assert train(out=out).model_sha256 == run.model_sha256
    fill_after(5)
    with pytest.raises(OSError, match="No space"):
        fedunlearn.Run(out).forget("1")
    monkeypatch.undo()
    assert fedunlearn.Run(out).forget("1").model_after == run.forget("1").model_after
