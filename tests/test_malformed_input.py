"""Every reader answers malformed input with an error of ours, and changes nothing."""

import json
import shutil
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import pytest
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fedunlearn
from fedunlearn.core.failures import Failure
from fedunlearn.core.messages import Body, ClientTask, Trained, Work
from fedunlearn.flower import wire
from fedunlearn.methods.fedup import messages as fedup_messages
from fedunlearn.methods.purge import messages as purge_messages
from fedunlearn.serving.verification import verify_receipt
from fedunlearn.settings import loading
from fedunlearn.settings.definition import Settings
from fedunlearn.storage import receipts
from tests.conftest import SMALL

SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
JSON = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=5,
)
REPLIES = [kind for kind in (*Body.__subclasses__(), *Work.__subclasses__()) if kind not in (ClientTask, Work)]
REPORTED = (fedunlearn.FedUnlearnError, sqlite3.Error)
"""What the command turns into a line of text."""
MANY = settings(max_examples=150, suppress_health_check=list(HealthCheck))


def spoiled(data, value):
    """The JSON value with one part, at any depth, replaced or removed."""
    if not isinstance(value, dict | list) or not value or data.draw(st.integers(0, 5)) == 0:
        return data.draw(JSON)
    key, copy = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value)))), value.copy()
    copy[key] = spoiled(data, value[key])
    if data.draw(st.integers(0, 4)) == 0:
        del copy[key]
    return copy


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    run = fedunlearn.train(
        out=tmp_path_factory.mktemp("run"), settings=SMALL | {"model.name": "tests.models:tiny", "rounds": 3}
    )
    run.forget("0", replay=0)
    run.forget(label=7)
    return run


@MANY
@given(st.data())
def test_a_reply(data):
    assert {fedup_messages.__name__, purge_messages.__name__} < {kind.__module__ for kind in REPLIES}
    kind, whole = data.draw(st.sampled_from(REPLIES)), Array(torch.ones(3))
    types = st.sampled_from(["float32", "int64", "complex64", "O", "U3", "V0", "M8[s]", "", "f4,f4"])
    shapes = st.lists(st.integers(-2, 2**62), max_size=3).map(tuple) | st.just((3,))
    contents = st.binary(max_size=20) | st.integers(0, len(whole.data)).map(lambda cut: whole.data[:cut])
    arrays = st.just(whole) | st.builds(Array, types, shapes, st.just(whole.stype), contents)
    names = st.sampled_from([*kind.model_fields, "other"])
    records = st.one_of(
        st.dictionaries(names, arrays).map(ArrayRecord),
        (st.dictionaries(names, JSON).map(json.dumps) | st.text() | st.just("[" * 10**5)).map(wire.text_record),
        st.sampled_from([MetricRecord({"json": 1}), ConfigRecord()]),
    )
    content = RecordDict(data.draw(st.dictionaries(st.sampled_from(["arrays", "fields"]), records)))
    with suppress(Failure):
        assert isinstance(wire.decode(content, kind), kind)


@given(st.integers(0, 127), st.integers(1, 255))
def test_a_changed_byte_in_an_arrays_header_is_noticed(position, change):
    content = wire.encode(Trained(weights=torch.ones(3), rows=1, loss=0.0))
    array = content["arrays"]["weights"]
    assert array.data == Array(torch.ones(3)).data
    array.data = bytes(byte ^ change * (place == position) for place, byte in enumerate(array.data))
    with pytest.raises(Failure, match="not what it is said to be"):
        wire.decode(content, Trained)


@MANY
@given(st.dictionaries(st.sampled_from(list(Settings().dotted())) | st.text(max_size=5), JSON, max_size=2))
def test_settings(tmp_path_factory, values):
    with suppress(fedunlearn.Refused):
        assert isinstance(loading.load(None, values, None, tmp_path_factory.getbasetemp()).settings, Settings)


@pytest.mark.parametrize("text", ["", "\0", "a" * 5000, "~nobody/x", "a:b", "=", '"', "\n,"])
def test_odd_text_in_any_setting(tmp_path, text):
    texts = [key for key, value in Settings().dotted().items() if isinstance(value, str)]
    for key in (
        key for key in texts if key != "serve" and (key, text) != ("model.name", "~nobody/x")
    ):  # these would name hosts
        out = tmp_path / key
        try:
            quick = {"rounds": 1, "data.limit": 60, "data.clients": 4, "model.name": "tests.models:tiny"}
            assert fedunlearn.train(out=out, settings=quick | {key: text}, home=tmp_path).status().rounds == 1
        except fedunlearn.Refused:
            assert not out.exists(), key


@MANY
@given(st.binary(max_size=40) | st.sampled_from([b"a = " + b"[" * 10**5, b"[data]\ndata = 1", b"data = 1"]))
def test_an_experiment_file(tmp_path_factory, contents):
    (file := tmp_path_factory.getbasetemp() / "experiment.toml").write_bytes(contents)
    with suppress(fedunlearn.Refused):
        assert loading.load(file, {}, None, file.parent).home == file.parent


@MANY
@given(st.data())
def test_a_receipt(original, tmp_path_factory, data):
    receipt, file = json.loads(original.folder.requests.bodies()[0]), tmp_path_factory.getbasetemp() / "receipt.json"
    changed = spoiled(data, receipt)
    file.write_bytes(data.draw(st.just(json.dumps(changed).encode()) | st.binary() | st.just(b"[" * 10**5)))
    with suppress(fedunlearn.Refused):
        verdict = verify_receipt(file, receipts.public_key(original.path / receipts.PUBLIC_KEY))
        assert not verdict.ok or changed == receipt


def damage(data, path):
    part = data.draw(
        st.sampled_from(["run.json", "requests.body", "artefacts.notes", "facts.value", "artefacts.file", "bytes"])
    )
    if part == "run.json":
        (path / part).write_text(json.dumps(spoiled(data, json.loads((path / part).read_text()))))
    elif part == "bytes":
        file = path / data.draw(st.sampled_from(["run.json", "ledger.sqlite", "public-key.pem", "signing-key.pem"]))
        file.write_bytes(file.read_bytes()[: data.draw(st.integers(0, 20_000))] + data.draw(st.binary(max_size=9)))
    else:
        table, column = part.split(".")
        with closing(sqlite3.connect(path / "ledger.sqlite")) as ledger, ledger:
            row, old = data.draw(st.sampled_from(ledger.execute(f"SELECT rowid, {column} FROM {table}").fetchall()))
            new = json.dumps(spoiled(data, json.loads(old))) if column != "file" else data.draw(st.text())
            ledger.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", (new, row))


@MANY
@given(st.data())
def test_a_run_folder(original, snapshot, data):
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(shutil.copytree(original.path, Path(scratch, "run")))
        damage(data, path)
        before = snapshot(path)
        for read in (
            lambda run: run.status(),
            lambda run: run.verify(),
            lambda run: run.model(),
            lambda run: run.forget("1", dry_run=True),
        ):
            with suppress(*REPORTED):
                read(fedunlearn.Run(path))
        assert snapshot(path) == before
