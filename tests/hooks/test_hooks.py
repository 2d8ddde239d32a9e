"""Hooks, with a real receiver and real couriers."""

import base64
import json
import random
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.serverapp.strategy import FedAvg
from standardwebhooks.webhooks import Webhook, WebhookVerificationError

import fedunlearn
from fedunlearn import Refused
from fedunlearn.deployment.description import Describe
from fedunlearn.flower import wire
from fedunlearn.hooks import caller, events
from fedunlearn.settings.loading import parse
from fedunlearn.storage.forget_request import ForgetRequest
from tests.hospitals import files_with
from tests.strategies.wrapped import apps

SECRET = f"whsec_{base64.b64encode(bytes(range(32))).decode()}"
PAGE = (Path(__file__).parents[2] / "docs/hooks.md").read_text()
TINY = {"rounds": 3, "data__limit": 200}
CALLBACKS = """
import pathlib, time

def note(event):
    with pathlib.Path(__file__).with_name("told.txt").open("a") as file:
        print(event["type"], file=file)

def hang(event):
    time.sleep(600)
"""


@pytest.fixture
def receiver():
    """A server that keeps what it is posted. It answers with its `statuses` in turn, and then with `otherwise`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status = server.statuses.pop(0) if server.statuses else server.otherwise
            length = int(self.headers.get("content-length", 1))
            if len(body := self.rfile.read(length)) < length:  # its sender was ended
                return
            server.calls.append((status, self.path, body, dict(self.headers)))
            self.send_response(status)
            self.send_header("location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.statuses, server.otherwise = [], [], 204
        server.url = f"http://127.0.0.1:{server.server_port}/t0ken"
        server.taken = lambda: [json.loads(body) for status, _, body, _ in server.calls if status == 204]
        (thread := threading.Thread(target=server.serve_forever, args=(0.01,))).start()
        yield server
        server.shutdown()
        thread.join()


def test_a_webhook_gets_signed_events_in_order_across_an_outage(receiver, train, tampered, monkeypatch, capfd, caplog):
    monkeypatch.setenv("FEDUNLEARN_WEBHOOK_SECRET", SECRET)
    receiver.statuses, sent = [307, 500], []

    def overhear(message, context, call_next):
        sent.append(str([dict(record) for record in message.content.config_records.values()]))
        return call_next(message, context)

    run = train(engine=tampered(overhear), hooks__webhook=receiver.url, hooks__wait=200, **TINY)
    receiver.otherwise = 503
    receipt = run.forget("1")
    assert len(receiver.taken()) == 3 and "has not had every event" in caplog.text
    receiver.otherwise = 204
    fedunlearn.train(out=run.path, settings={"rounds": 4})
    told = receiver.taken()
    assert [event["data"]["round"] for event in told] == [1, 2, 3, 3, 4] and told[0]["data"]["clients"] == 5
    assert (told[3]["type"], told[3]["data"]) == ("request.done", json.loads(receipt.model_dump_json()))
    assert {path for _, path, *_ in receiver.calls} == {"/t0ken"}

    exec(re.search(r"```python\n(import base64.*?)```", PAGE, re.DOTALL)[1], page := {})
    known = run.status().run, (run.path / "public-key.pem").read_bytes()
    for _, _, body, headers in receiver.calls:
        assert page["checked"](body, headers, *known) == Webhook(SECRET).verify(body, headers)
    with pytest.raises(WebhookVerificationError):
        page["checked"](body.replace(b"4", b"5"), headers, *known)

    log, asked = "".join(capfd.readouterr()) + caplog.text, wire.encode(Describe(settings=run.folder.settings))
    assert "answered 307" in log and "fedavg" in sent[0] and files_with(SECRET, run.path) == []
    assert not any("t0ken" in text for text in (log, *sent, wire.text(asked, "fields"), str(told)))


def test_a_hook_that_hangs_holds_up_no_other_and_loses_nothing(receiver, run, tmp_path, monkeypatch, wait_for):
    (tmp_path / "mine.py").write_text(CALLBACKS)
    monkeypatch.setenv("RECEIVER", f"{receiver.url}?key=1")
    hooks, threads = {"callback": "mine:hang", "webhook": "env:RECEIVER", "wait": 0}, threading.enumerate()
    monkeypatch.setattr(caller, "TURN_SECONDS", 600)

    def wait_for_the_webhook(event):  # it is served while the run goes on
        if event["data"]["round"] == 9:
            wait_for(lambda: len(receiver.taken()) >= 9)

    settings = {"rounds": 11, "hooks": hooks}
    fedunlearn.train(out=run.path, settings=settings, home=tmp_path, on_event=wait_for_the_webhook)
    assert run.status().rounds == 11 and len(receiver.taken()) >= 9 and threading.enumerate() == threads
    fedunlearn.train(out=run.path, settings={"hooks": {"callback": "mine:note", "webhook": "", "wait": 200}})
    assert (tmp_path / "told.txt").read_text().split() == [events.ROUND] * 11


def test_a_function_that_draws_fails_and_dawdles_changes_no_byte(tmp_path, caplog, monkeypatch):
    told, settings = [], {"model.name": "tests.models:Awkward", "rounds": 6, "data.limit": 200, "data.clients": 4}
    monkeypatch.setattr(caller, "REST", 10**6)

    def meddle(event):
        told.append((event["type"], fedunlearn.Run(tmp_path / "run").folder.is_locked()))
        torch.manual_seed(len(told)), torch.rand(3), np.random.rand(), random.random()
        torch.set_grad_enabled(False)
        time.sleep(2 * caller.TURN_SECONDS)
        raise ValueError

    run, plain = (
        fedunlearn.train(out=tmp_path / name, settings=settings, on_event=hook)
        for name, hook in {"run": meddle, "plain": None}.items()
    )
    assert run.forget("1").model_after == plain.forget("1").model_after and "on_event failed" in caplog.text
    assert told == [(events.ROUND, True), *[(events.ROUND, False)] * 5, ("request.done", False)]


def test_a_failed_request_is_told_and_no_loss_is_one_client_s(train, tampered):
    def fail(message, context, call_next):
        raise RuntimeError

    told, run = [], train(fraction=0.2, **TINY)
    broken = fedunlearn.Run(run.path, tampered(fail), on_event=told.append)
    broken.wait(broken.submit(ForgetRequest(clients=["1"], method="fedup")).id)
    assert [event["type"] for event in told] == ["request.failed"]
    rounds = [event["data"] for event, _ in events.after(run.folder, events.Cursor())]
    assert any(data["clients"] == 1 for data in rounds)
    assert all((data["loss"] is None) == (data["clients"] < 2) for data in rounds)


def test_tensorboard_reads_the_ledger_s_figures_and_none_from_before_an_erasure(train, monkeypatch):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = train(hooks__tensorboard=True, hooks__wait=200, **TINY)

    def curves():
        found = reader.EventAccumulator(str(run.path / "tensorboard")).Reload()
        return {tag: [(point.step, point.value) for point in found.Scalars(tag)] for tag in found.Tags()["scalars"]}

    before = curves()
    assert before["train/clients"] == [(1, 5), (2, 5), (3, 5)]
    assert before["test/accuracy"] == [(3, pytest.approx(run.status().accuracy))]
    with monkeypatch.context() as crashed:
        crashed.setattr("fedunlearn.hooks.couriers.catch_up", lambda folder: None)
        assert not run.forget("1", method="retrain").qualifications
    assert list((run.path / "tensorboard").iterdir()) == []
    fedunlearn.train(out=run.path)
    after, never = curves(), train(exclude="1", **TINY).folder
    assert after["train/loss"] == [(n, pytest.approx(events.round_figures(never, n)["loss"])) for n in (1, 2, 3)]
    assert after["train/loss"] != before["train/loss"] and after["request/client_work"] == [(1, 1.0)]


def test_a_wrapped_app_has_hooks(receiver, tmp_path):
    settings = {"hooks.webhook": receiver.url, "hooks.wait": 200}
    apps.start(fedunlearn.wrap(FedAvg(), tmp_path, settings=settings), apps.nodes(), 2)
    apps.queue(tmp_path, "4")
    apps.start(fedunlearn.wrap(FedAvg(), tmp_path), apps.nodes(), 3)
    assert [event["type"] for event in receiver.taken()] == [events.ROUND, events.ROUND, "request.done", events.ROUND]


def test_the_runs_of_a_comparison_fire_no_hook(receiver, tmp_path):
    settings = {"rounds": 2, "data.limit": 200, "data.clients": 4, "scenario.name": "backdoor"}
    fedunlearn.compare(out=tmp_path, methods=["none"], seeds=1, settings=settings | {"hooks.webhook": receiver.url})
    assert receiver.calls == [] and files_with("t0ken", tmp_path) == []


@pytest.mark.parametrize(
    "url", ["http://example.org/s3cret", "https://me:s3cret@example.org", "https://example.org?s3cret", "ftp://s3cret"]
)
def test_an_unsafe_url_is_refused_without_being_quoted(url):
    with pytest.raises(Refused, match=r"hooks\.webhook") as refusal:
        parse({"hooks.webhook": url})
    assert "s3cret" not in str(refusal.value)
