"""Apps with no ServerApp, which `start_simulation` or `start_server` runs: their messages pass as the older calls.

A client gives its identity as its properties, so one that is not written in Python can give it too.
"""

import secrets
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from flwr.app import ConfigRecord, Context, Error, Message, RecordDict
from flwr.client import Client
from flwr.clientapp import ClientApp
from flwr.common import Code, GetPropertiesIns, GetPropertiesRes, Status
from flwr.compat.common import recorddict_compat as compat

from fedunlearn.core import seeding
from fedunlearn.core.failures import Cause
from fedunlearn.core.messages import Identify, Identity
from fedunlearn.flower import notes, wire
from fedunlearn.flower.unpublished.frames import allow_messages

NAME = "client-id"


def node_of(proxy: Any) -> int:
    """Give a proxy's node id. One of `start_server` has none of its own."""
    return getattr(proxy, "node_id", None) or seeding.seed_for("node", proxy.cid)


@dataclass
class ProxyGrid:
    """A client manager's proxies, as a grid."""

    manager: Any
    _calls: dict[str, Future[Message]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        allow_messages()
        self._threads = ThreadPoolExecutor()

    def get_node_ids(self) -> list[int]:
        return [node_of(proxy) for proxy in list(self.manager.all().values())]

    def get_nodes(self) -> list[Any]:
        return []

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        proxies, names = {node_of(proxy): proxy for proxy in list(self.manager.all().values())}, []
        for message in messages:
            names.append(name := secrets.token_hex(8))
            vars(message.metadata)["_message_id"] = name
            self._calls[name] = self._threads.submit(_call, proxies.get(message.metadata.dst_node_id), message)
        return names

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        return [self._calls.pop(name).result() for name in message_ids if self._calls[name].done()]


def _call(proxy: Any, message: Message) -> Message:
    content, kind, more = message.content, message.metadata.message_type, (message.metadata.ttl, None)
    try:
        if kind == "train":
            answer = compat.fitres_to_recorddict(proxy.fit(compat.recorddict_to_fitins(content, True), *more), True)
        elif kind == "evaluate":
            scores = proxy.evaluate(compat.recorddict_to_evaluateins(content, True), *more)
            answer = compat.evaluateres_to_recorddict(scores)
        else:
            note = str(content[notes.KEY][notes.KEY]) if notes.KEY in content else ""
            said = proxy.get_properties(GetPropertiesIns({notes.KEY: note}), *more).properties
            known = {name: said[name] for name in Identity.model_fields if name in said}
            answer = wire.encode(Identity.model_validate(known | {"client": said.get(NAME)}))
    except Exception as error:
        return Message(Error(int(Cause.CODE_RAISED), f"{type(error).__name__}: {error}"), reply_to=message)
    return Message(answer, reply_to=message)


class AppClient(Client):
    """A client of the older API that passes each call to a ClientApp."""

    def __init__(self, app: ClientApp, context: Context) -> None:
        allow_messages()
        self._app, self._context = app, context

    def get_properties(self, ins: GetPropertiesIns) -> GetPropertiesRes:
        if (note := ins.config.get(notes.KEY)) is None:
            answer = self._ask("get_properties", compat.getpropertiesins_to_recorddict(ins))
            return compat.recorddict_to_getpropertiesres(answer)
        content = RecordDict({notes.KEY: ConfigRecord({notes.KEY: note})} if note else {})
        identity = wire.decode(self._ask(Identify.message_type, content), Identity)
        return GetPropertiesRes(Status(Code.OK, ""), identity.model_dump() | {NAME: identity.client})

    def get_parameters(self, ins: Any) -> Any:
        answer = self._ask("get_parameters", compat.getparametersins_to_recorddict(ins))
        return compat.recorddict_to_getparametersres(answer, True)

    def fit(self, ins: Any) -> Any:
        return compat.recorddict_to_fitres(self._ask("train", compat.fitins_to_recorddict(ins, True)), True)

    def evaluate(self, ins: Any) -> Any:
        return compat.recorddict_to_evaluateres(self._ask("evaluate", compat.evaluateins_to_recorddict(ins, True)))

    def _ask(self, kind: str, content: RecordDict) -> RecordDict:
        if (reply := self._app(Message(content, self._context.node_id, kind), self._context)).has_error():
            raise wire.failure(reply)
        return reply.content
