"""Flower nodes in this process, and a backend whose every task and reply is a Flower message."""

import copy
import secrets
from collections import defaultdict
from pathlib import Path

from flwr.app import Context, Error, Message, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.run import Run

from fedunlearn.clients import app
from fedunlearn.clients.handlers import handle
from fedunlearn.clients.site import ModelCache, Site
from fedunlearn.core import seeding
from fedunlearn.core.failures import Failure
from fedunlearn.flower import wire
from fedunlearn.flower.unpublished.frames import allow_messages
from fedunlearn.simulations.backends.worker import SIMULATED
from fedunlearn.simulations.data_cache import DataCache
from fedunlearn.storage.folder import site_folder
from fedunlearn.strategies.backend import Backend
from fedunlearn.system import compute


def node_id(name):
    return seeding.seed_for("node", name)


class Nodes(Grid):
    """An app's nodes. Their ids change with `names`, as Flower's do from run to run."""

    run = Run.create_empty(1)
    set_run = create_message = None

    def __init__(self, app, names="abcde"):
        allow_messages()
        self.app, self.names, self._replies = app, list(names), {}
        self.states = defaultdict(RecordDict)

    def context(self, name):
        return Context(0, node_id(name), {"partition-id": self.names.index(name)}, self.states[name], {})

    def deliver(self, messages, timeout):
        for name, message in messages:
            try:
                yield self.app(copy.deepcopy(message), self.context(name))
            except Exception as error:
                yield Message(Error(2, str(error)), reply_to=message)

    def get_node_ids(self):
        return [node_id(name) for name in self.names]

    def send_and_receive(self, messages, *, timeout=None):
        names = {node_id(name): name for name in self.names}
        addressed = ((names.get(message.metadata.dst_node_id), message) for message in messages)
        return list(self.deliver([(name, message) for name, message in addressed if name], timeout))

    def push_messages(self, messages):
        named = {secrets.token_hex(16): message for message in messages}
        for name, message in named.items():
            message.metadata.__dict__["_message_id"] = name
        self._replies |= {r.metadata.reply_to_message_id: r for r in self.send_and_receive(named.values())}
        return list(named)

    def pull_messages(self, message_ids):
        return [self._replies.pop(name) for name in message_ids if name in self._replies]


class Clients(Nodes):
    """A simulated run's clients, each behind the real ClientApp."""

    def __init__(self, folder):
        super().__init__(app.build(self._answer, SIMULATED), folder.manifest.clients)
        self._run, self._data, self._models = folder.path, DataCache(), ModelCache()

    def context(self, name):
        return Context(
            0, node_id(name), {"client-id": name, "state": str(site_folder(self._run, name))}, RecordDict(), {}
        )

    def _answer(self, task, message, context):
        node = context.node_config
        (config, given), state = app.read(task, message.content, node["client-id"]), Path(node["state"])
        with compute.reproducible(config.settings):
            data = self._data.get(config, given.client, state, given.omitted)
            site = Site(given.client, config, data, given.omitted, state, self._models, node)
            return handle(site, given.task, SIMULATED)


class Tampered(Backend):
    """Passes each message through `mod(message, context, call_next)`. Replies come in the reverse order."""

    def __init__(self, folder, mod):
        self._clients, self._mod = Clients(folder), mod

    def online(self):
        return self._clients.names

    def run(self, config, assignments):
        results = {}
        for given, content in zip(assignments, wire.instructions(config, assignments), strict=True):
            message = Message(content, node_id(given.client), given.task.message_type)
            try:
                if given.client in self.online():
                    reply = self._mod(message, self._clients.context(given.client), self._clients.app)
                    results[given.client] = wire.result(reply, given.task.reply)
            except Exception as error:
                results[given.client] = Failure.of(error)
        return dict(reversed(results.items()))
