"""Sites that are late or silent, or that say too much. The SuperLink is a stand-in, so that no test waits for one."""

import json
import logging
import sys
import threading
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from flwr.app import Message, RecordDict
from starlette.exceptions import HTTPException

from fedunlearn.core.messages import Body, Described, Locate, Located
from fedunlearn.core.omitted import RowNames
from fedunlearn.deployment import supervisor
from fedunlearn.flower import wire
from fedunlearn.flower.unpublished import gate, sessions
from fedunlearn.flower.unpublished.frames import allow_messages
from fedunlearn.flower.unpublished.sessions import SiteSession
from fedunlearn.settings.definition import Settings
from fedunlearn.settings.loading import Experiment
from fedunlearn.strategies.deployed import survey
from fedunlearn.strategies.deployed.registry import SiteRegistry

NO_SITES = SimpleNamespace(config=lambda: SimpleNamespace(sites={}))


class StandInLink:
    def __init__(self):
        self.held = {}

    def push_messages(self, messages):
        named = {f"to {message.metadata.dst_node_id}": message for message in messages}
        self.held |= named
        return list(named)

    def reply_to(self, instruction):
        return Message(wire.encode(Located(rows=0, trained_rows=0)), reply_to=self.held[instruction])

    def discard(self, name):
        del self.held[name]


def exchange_with_one_that_never_answers(timeout):
    allow_messages()
    sites = SiteRegistry(NO_SITES, link := StandInLink())
    prompt, slow = SiteSession("prompt", 2), SiteSession("slow", 3)
    prompt.wake = lambda: setattr(prompt.pending, "missing", set())
    slow.wake = lambda: setattr(slow.pending, "handed_over", True)
    sites.sessions, started = {"prompt": prompt, "slow": slow}, time.monotonic()
    slow.heard()
    outcomes = sites.exchange(dict.fromkeys(sites.sessions, (Locate(names=RowNames()), RecordDict())), timeout)
    assert isinstance(outcomes["prompt"], Body) and not link.held
    with pytest.raises(HTTPException, match="403"):  # on which a SuperNode drops its late reply, and goes on
        gate.SiteCall(slow, None, None).pending()
    return str(outcomes["slow"]), time.monotonic() - started, sites.online()


def test_a_site_that_works_past_the_timeout_loses_that_round_and_stays_online():
    reason, seconds, online = exchange_with_one_that_never_answers(timeout=0.2)
    assert reason == "no reply within the timeout of 0.2 s" and 0.2 <= seconds < 10 and "slow" in online


def test_a_site_that_goes_silent_is_not_awaited_until_the_timeout(monkeypatch):
    monkeypatch.setattr(sessions, "SILENCE_SECONDS", 0.2)
    reason, seconds, online = exchange_with_one_that_never_answers(timeout=20)
    assert reason == "it went offline" and 0.2 <= seconds < 10 and "slow" not in online


@pytest.fixture
def log(caplog, monkeypatch):
    logger = logging.getLogger("fedunlearn")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    return caplog


def test_a_program_that_prints_without_end_does_not_fill_the_log(tmp_path, log):
    others = set(threading.enumerate())
    with ExitStack() as stack:
        group = supervisor.Group(tmp_path, stack)
        group.start("chatty", [sys.executable, "-c", "for _ in range(1000): print('x' * 5000)"])
        group.first_to_end()
        for relay in set(threading.enumerate()) - others:
            relay.join(10)
    *lines, last = log.messages
    assert lines == ["x" * supervisor.MAX_LINE_LENGTH] * supervisor.MAX_LINES and "left out" in last


@pytest.mark.parametrize(
    ("odd", "said"),
    [
        ({"classes": list(range(10_001))}, "over 10,000 classes"),
        ({"classes": ["a", "b" * 10**5]}, "over 1,000 characters"),
        ({"classes": ["a", "\ud800"]}, "surrogates"),
        ({"shape": [-2, -2]}, "negative size"),
        ({"shape": [0] * 10**5}, "rows have shape"),
        ({"shape": [], "resized": True}, "make no sense"),
        ({"shape": [2**24], "tokens": {}, "columns": [{"name": "text", "role": "text"}]}, "its text is longer"),
    ],
)
def test_a_description_that_no_run_could_use_is_reported_briefly_and_asked_for_again(
    odd, said, tmp_path, log, monkeypatch
):
    allow_messages()
    monkeypatch.setattr(survey, "RETRY_SECONDS", 0)
    good, replies = {"classes": [0, 1], "shape": [4], "kind": "float"}, []
    for part in (good | odd, good):
        replies.append(Message(content := wire.encode(Body()), 1, "query"))
        content["fields"] = wire.text_record(json.dumps({"data": part}))
    sites = SimpleNamespace(
        sessions={"ann": None},
        online=lambda: {"ann"},
        config=SimpleNamespace(quorum=lambda count, begun: count),
        exchange=lambda messages, timeout: {"ann": wire.result(replies.pop(0), Described)},
    )
    schema = survey.survey(Experiment(Settings(), tmp_path), sites).schema
    (message,) = log.messages
    assert (schema.classes, schema.shape) == ((0, 1), (4,)) and said in message and len(message) < 2100
