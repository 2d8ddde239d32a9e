"""Sites that hold a good key, and do not keep to the protocol. The server is real; they speak Flower's Fleet API."""

import os
from contextlib import ExitStack

import httpx
import numpy as np
import pytest
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from flwr.app import Array, ArrayRecord, Message, RecordDict
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, ObjectTree, PushObjectRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_id, get_object_tree
from flwr.supercore.primitives.asymmetric import generate_key_pairs, public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedunlearn.flower.unpublished.frames import allow_messages
from fedunlearn.strategies.deployed.registry import SPARE_BYTES

SITES = ("flood", "repeat", "forge", "stall", "garble", "crash", "spoil", "nest")


class RogueSite:
    def __init__(self, cluster, stack, site, signer=None):
        key = load_ssh_private_key((cluster.bundles[site] / "node.key").read_bytes(), None)
        address, authority = (
            f"{cluster.network.server_address}:{cluster.port}",
            (cluster.folder / "ca.crt").read_bytes(),
        )
        signing = [NodeAuthHttpInterceptor(signer or key, key.public_key())]
        self.fleet = stack.enter_context(FleetHttpClient.from_server_address(address, False, authority, signing))
        self.public = public_key_to_bytes(key.public_key())

    def connect(self):
        request = fleet.ActivateNodeRequest(public_key=self.public, heartbeat_interval=30)
        self.node = Node(node_id=self.fleet.ActivateNode(request).node_id)

    def pull(self):
        while not (pulled := self.fleet.PullMessages(fleet.PullMessagesRequest(node=self.node)).messages_list):
            pass
        self.instruction = message_from_proto(pulled[0])

    def reply(self, arrays, to=None):
        record = ArrayRecord({name: Array(values) for name, values in arrays.items()})
        return Message(RecordDict({"arrays": record}), reply_to=to or self.instruction)

    def announce(self, message, tree=None):
        message.metadata.__dict__["_message_id"] = message.object_id
        header = message_to_proto(remove_content_from_message(message))
        trees = [tree or get_object_tree(message)]
        return self.fleet.PushMessages(
            fleet.PushMessagesRequest(node=self.node, messages_list=[header], message_object_trees=trees)
        )

    def push(self, session, name, content):
        run = self.instruction.metadata.run_id
        self.fleet.PushObject(
            PushObjectRequest(node=self.node, run_id=run, session_id=session, object_id=name, object_content=content)
        )

    def send(self, message):
        announced, parts = self.announce(message), get_all_nested_objects(message)
        for name in announced.objects_to_push:
            self.push(announced.session_id, name, parts[name].deflate())


def doubling(inner):
    """An array whose two chunks are another array."""
    outer = Array(np.zeros(1))
    outer.__dict__["_chunks"] = [(inner.object_id, inner)] * 2
    return outer


def refusal(call, *arguments):
    with pytest.raises(httpx.HTTPStatusError) as refused:
        call(*arguments)
    return refused.value.response.status_code


def test_a_site_may_send_only_its_own_reply_and_only_so_much(cluster):
    allow_messages()
    cluster.init(SITES)
    cluster.start_server()
    cluster.until(lambda: cluster.events("server", "awaiting"))
    with ExitStack() as stack:
        cluster.network.call("operator", lambda: misbehave(cluster, stack))
        (verdict,) = cluster.until(lambda: cluster.events("server", "bad-data"))
    reasons = dict(part.split('": ', 1) for part in verdict["message"].split('site "')[1:])
    assert reasons["flood"].startswith("its reply is larger") and reasons["repeat"].startswith("its reply is larger")
    assert reasons["stall"].startswith("it went offline") and reasons["crash"].startswith("it restarted twice")
    assert reasons["garble"].startswith("malformed reply") and reasons["forge"].startswith("malformed message")
    assert reasons["spoil"].startswith("Flower refused a part") and reasons["nest"].startswith("malformed reply")
    assert not cluster.events("server", "restarting")
    assert len(cluster.events("server", "connected")) == len(SITES) + 30  # 29 more of "spoil", and one of "crash"
    assert (cluster.home("server") / "log").stat().st_size < 50_000

    old = RogueSite(cluster, stack, "forge")
    cluster.add("forge", "--replace")
    with stack:
        cluster.network.call("operator", lambda: replace_key(cluster, old, RogueSite(cluster, stack, "forge")))


def misbehave(cluster, stack):
    assert refusal(RogueSite(cluster, stack, "flood", signer=generate_key_pairs()[0]).connect) == 401
    sites = flood, repeat, forge, stall, garble, crash, spoil, nest = [
        RogueSite(cluster, stack, site) for site in SITES
    ]
    for step in (RogueSite.connect, RogueSite.pull):
        for site in sites:
            step(site)

    noise = np.frombuffer(os.urandom(SPARE_BYTES + 2**20), np.uint8)
    assert refusal(flood.send, flood.reply({"x": noise})) == 413
    assert refusal(repeat.send, repeat.reply({"x": np.zeros_like(noise)})) == 413  # 10 MiB on the wire

    small = {"x": np.zeros(3)}
    assert refusal(forge.announce, forge.reply(small, to=stall.instruction)) == 403
    instruction = Message(RecordDict(), stall.node.node_id, "train")
    instruction.metadata.__dict__.update(_run_id=stall.instruction.metadata.run_id, _src_node_id=1)
    assert refusal(forge.announce, instruction) == 403
    theirs = ConfirmMessageReceivedRequest(node=forge.node, message_object_id=stall.instruction.metadata.message_id)
    assert refusal(forge.fleet.ConfirmMessageReceived, theirs) == 410
    assert refusal(forge.push, "", "0" * 64, b"unannounced") == 403
    reply = forge.reply(small)
    doubled = get_object_tree(reply)
    doubled.children.append(ObjectTree(object_id=doubled.children[0].object_id))
    assert refusal(forge.announce, reply, doubled) == 400
    misnamed = get_object_tree(reply)
    misnamed.children.append(ObjectTree(object_id="no hash"))
    assert refusal(forge.announce, reply, misnamed) == 400
    forge.send(reply)
    assert refusal(forge.announce, forge.reply(small)) == 403

    stall.announce(stall.reply({"x": np.ones(3)}))
    stall.fleet.DeactivateNode(fleet.DeactivateNodeRequest(node_id=stall.node.node_id))

    reply = garble.reply({"x": np.arange(3)})
    announced = garble.announce(reply, ObjectTree(object_id=reply.object_id))  # without its parts
    garble.push(announced.session_id, reply.object_id, reply.deflate())

    for _ in range(35):
        spoil.connect()
    deep, unknown = b"Array  9999\0" + b"[" * 9999, b"x" * 10**6 + b"  0\0"  # Flower's error quotes the unknown type
    reply = spoil.reply(small)
    tree = ObjectTree(object_id=reply.object_id, children=[{"object_id": get_object_id(p)} for p in (deep, unknown)])
    session = spoil.announce(reply, tree).session_id
    assert refusal(spoil.push, session, get_object_id(deep), deep) == 400
    spoil.push(session, get_object_id(unknown), unknown)

    reply = nest.reply({})
    reply.content["arrays"]["x"] = doubling(Array(np.ones(7)))
    nest.send(reply)

    first = crash.instruction.metadata.message_id
    crash.connect()
    crash.pull()
    assert crash.instruction.metadata.message_id != first
    crash.fleet._client.timeout = httpx.Timeout(None, read=3)
    with pytest.raises(httpx.TimeoutException):  # there is no third time
        crash.pull()


def replace_key(cluster, old, new):
    def admitted(site):
        try:
            site.connect()
        except httpx.HTTPStatusError as error:
            assert error.response.status_code == 401
            return False
        return True

    cluster.until(lambda: admitted(new))
    assert not admitted(old)
