"""The ClientApp. The same handlers run on every engine and at real sites."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from clients.handlers import HANDLERS, Handler
from clients.site import Site
from fedunlearn import compute, wire
from fedunlearn.data.holding import Holding
from fedunlearn.data.omitted import Omitted
from fedunlearn.ledger.manifest import Brief
from fedunlearn.messages import Task

Load = Callable[[Brief, Context, Omitted], Holding]
"""Finds the rows of the client that a context belongs to."""

_brief = lru_cache(maxsize=4)(Brief.model_validate_json)


def build(load: Load, handlers: Mapping[type[Task], Handler] = HANDLERS) -> ClientApp:
    """A ClientApp for nodes whose config names their `client-id` and a `state` folder."""
    app = ClientApp()
    for task, handler in handlers.items():
        category, _, action = task.message_type.partition(".")
        getattr(app, category)(action or "default")(partial(_answer, load, task, handler))
    return app


def _answer(load: Load, task: type[Task], handler: Handler, message: Message, context: Context) -> Message:
    brief, node = _brief(wire.text(message.content, "brief")), context.node_config
    with compute.reproducible(brief.settings):
        omitted = Omitted.model_validate_json(wire.text(message.content, "omitted"))
        holding = load(brief, context, omitted)
        holding.check()
        holding.save()
        site = Site(str(node["client-id"]), brief, holding, omitted, Path(str(node["state"])), node)
        body = handler(site, wire.decode(message.content, task))
    return Message(wire.encode(body), reply_to=message)
