"""What must hold whichever method answers a request."""

import errno
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import fedunlearn
from fedunlearn.storage import disk
from fedunlearn.storage.forget_request import ForgetRequest
from fedunlearn.storage.requests import Requests
from fedunlearn.storage.store import client_source
from tests.conftest import SMALL

PURGE = {"strategy": "purge", "purge.students": 2, "purge.teacher-epochs": 2, "purge.student-epochs": 2}
WAYS = {"lmcleaner": {}, "retrain": {}, "fedup": {}, "purge": PURGE, "retrain on purge": PURGE}


class Crash(BaseException):
    pass


@pytest.fixture(scope="module", params=WAYS)
def way(request, tmp_path_factory):
    settings = SMALL | {"model.name": "tests.models:Awkward", "rounds": 4, "data.limit": 400} | WAYS[request.param]
    return request.param.split()[0], fedunlearn.train(out=tmp_path_factory.mktemp("way"), settings=settings).path


@pytest.fixture
def method(way):
    return way[0]


@pytest.fixture
def copy(way, tmp_path):
    return lambda name="run": fedunlearn.Run(shutil.copytree(way[1], tmp_path / name))


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ({"client": "nobody"}, 'no client "nobody"'),
        ({"client": list("01234")}, "no client with data would be left"),
        ({"label": "eleven"}, "eleven"),
        ({"client": "1", "samples": ["99999"]}, 'no row "99999"'),
    ],
)
def test_a_target_that_cannot_be_forgotten_is_refused(copy, method, snapshot, target, cause):
    run = copy()
    before = snapshot(run.path)
    with pytest.raises(fedunlearn.Refused, match=cause):
        run.forget(**target, method=method)
    assert snapshot(run.path) == before


def test_callers_at_once_get_one_receipt_and_a_valid_model(copy, method, tmp_path):
    run = copy()
    with ThreadPoolExecutor(3) as pool:
        receipts = list(pool.map(lambda _: fedunlearn.Run(run.path).forget("1", method=method), range(3)))
    assert receipts == run.status().requests * 3 and run.verify().ok
    state = run.model().state_dict()
    variances = [tensor for name, tensor in state.items() if name.endswith("running_var")]
    assert variances and all((tensor > 0).all() for tensor in variances)
    assert not any(tensor.is_floating_point() for name, tensor in state.items() if name.endswith("batches_tracked"))
    run.export(tmp_path / "model.safetensors")


def test_the_first_client_stays_out_through_a_second_request_and_more_training(copy, method, tampered):
    run, asked = copy(), set()
    first = run.forget("1", method=method)

    def listen(message, context, call_next):
        asked.add(context.node_config["client-id"])
        return call_next(message, context)

    fedunlearn.Run(run.path, tampered(listen)).forget("2", method=method)
    fedunlearn.train(
        out=run.path, settings={} if run.folder.settings.strategy == "purge" else {"rounds": 6}, engine=tampered(listen)
    )
    assert "1" not in asked and run.verify().ok
    assert run.status().clients["1"] == ("suppressed" if first.guarantee == "suppressed" else "forgotten")
    assert first.guarantee == "suppressed" or not run.folder.store.made_from(client_source("1"))


@pytest.mark.parametrize(
    ("owner", "name", "call", "fault"),
    [
        (Requests, "save", 1, Crash()),
        (disk, "write_tensors", 1, Crash()),
        (disk, "write_tensors", 2, OSError(errno.ENOSPC, "No space left on device")),
        (Requests, "save", 2, Crash()),
        (Requests, "save", 3, Crash()),
    ],
)
def test_a_request_that_is_cut_short_finishes_once(copy, method, monkeypatch, owner, name, call, fault):
    expected, run = copy("unbroken").forget("1", method=method), copy()
    request, real, calls = run.submit(ForgetRequest(clients=["1"], method=method)), getattr(owner, name), []

    def fatal(*arguments):
        calls.append(real(*arguments))
        if len(calls) == call:
            raise fault
        return calls[-1]

    with monkeypatch.context() as patch, pytest.raises(type(fault)):
        patch.setattr(owner, name, fatal)
        run.wait(request.id)
    reopened = fedunlearn.Run(run.path)
    receipt = reopened.wait(request.id)
    assert receipt.state == "done" and reopened.status().requests == [receipt]
    # FedUP's clients never draw the same noise twice.
    assert receipt.details["filter"] == "fitted" if method == "fedup" else receipt.model_after == expected.model_after
    assert reopened.verify().ok and not reopened.folder.store.strays()


def test_nothing_is_computed_from_altered_files_and_verify_names_them(copy, method):
    run = copy()
    before, paths = run.model_sha256, sorted(run.folder.store.folder.iterdir())
    for path in paths:
        path.write_bytes(path.read_bytes()[:-1])
    assert all(path.name in " ".join(run.verify().problems) for path in paths)
    with pytest.raises(fedunlearn.FedUnlearnError, match="truncated or altered"):
        run.forget("1", method=method)
    assert run.model_sha256 in (before, None)


def test_an_edited_receipt_is_named(copy, method):
    run = copy()
    receipt = run.forget("1", method=method)
    with closing(sqlite3.connect(run.folder.database.path)) as ledger, ledger:
        ledger.execute("""UPDATE requests SET body = replace(body, '["1"]', '["2"]')""")
    assert f"receipt {receipt.id} was edited" in " ".join(run.verify().problems)
