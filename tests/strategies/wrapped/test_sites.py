"""What one site's odd replies may cost a wrapped app."""

import logging
import time

import pytest
import torch
from flwr.app import Error, Message, RecordDict
from flwr.serverapp import strategy as flower

import fedunlearn
from fedunlearn.flower.exchange import exchange
from fedunlearn.flower.names import NodeNames
from tests.nodes import Nodes, node_id
from tests.strategies.wrapped.apps import nodes, start


class Tampered(Nodes):
    """`change(name, instruction, reply)` gives what a node sends in place of its reply."""

    def __init__(self, change, names="abc"):
        super().__init__(nodes().app, names)
        self.change = change

    def deliver(self, messages, timeout):
        for (name, message), reply in zip(messages, super().deliver(messages, timeout), strict=True):
            yield self.change(name, message, reply)


@pytest.mark.parametrize("kind", ["train", "evaluate"])
def test_one_sites_odd_metrics_cost_only_the_metrics(kind, tmp_path):
    def change(name, message, reply):
        if name == "a" and message.metadata.message_type == kind:
            reply.content["metrics"]["size"] = [0.5, 0.25]
        return reply

    result = start(fedunlearn.wrap(flower.FedAvg(), tmp_path), Tampered(change), rounds=1)
    assert bool(result.train_metrics_clientapp) == (kind != "train")
    assert bool(result.evaluate_metrics_clientapp) == (kind != "evaluate")
    reference = start(flower.FedAvg(), nodes(count=3), rounds=1)
    torch.testing.assert_close(*(r.arrays.to_torch_state_dict()["w"] for r in (result, reference)))


@pytest.mark.parametrize("kind", ["query.identify", "evaluate"])
@pytest.mark.parametrize("site", [min("abc", key=node_id), max("abc", key=node_id)])
def test_one_sites_long_error_neither_stops_the_run_nor_fills_the_log(kind, site, tmp_path, capsys, caplog):
    def change(name, message, reply):
        fails = name == site and message.metadata.message_type == kind
        return Message(Error(2, "x" * 10**5), reply_to=message) if fails else reply

    caplog.set_level(logging.INFO, "flwr")
    assert start(fedunlearn.wrap(flower.FedAvg(), tmp_path), Tampered(change), rounds=1).evaluate_metrics_clientapp
    log = capsys.readouterr().err + caplog.text
    assert "x" * 400 in log and "x" * 401 not in log


def test_a_node_that_left_before_it_gave_its_name_is_asked_again():
    grid = Tampered(lambda name, message, reply: Message(Error(5, "gone"), reply_to=message) if name == "c" else reply)
    names = NodeNames(grid, 1)
    assert set(names.online()) == {"0", "1"}
    grid.names, grid.change = list("ab"), lambda name, message, reply: reply
    names.online()
    grid.names.append("c")
    assert set(names.online()) == {"0", "1", "2"}


def test_a_message_outlives_its_timeout_and_a_reply_that_has_come_is_not_lost_to_it():
    grid = Tampered(lambda name, message, reply: time.sleep(0.02) or reply)
    for timeout in (0.01, 1e6):
        message = Message(RecordDict(), node_id("a"), "evaluate")
        (reply,) = exchange(grid, [message], timeout)
        assert reply is not None and message.metadata.ttl >= timeout
