"""The ClientApp: a thin adapter from Flower's messages to the handlers."""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedunlearn.clients.identity import identify
from fedunlearn.core.failures import Failure
from fedunlearn.core.messages import Assignment, Body, ClientTask
from fedunlearn.core.omitted import Omitted
from fedunlearn.flower import wire
from fedunlearn.settings.run_config import RunConfig

Answer = Callable[[type[ClientTask[Any]], Message, Context], Body]


def build(answer: Answer, tasks: Iterable[type[ClientTask[Any]]]) -> ClientApp:
    """Make a ClientApp that takes these tasks. A `Failure` that `answer` raises becomes an error reply."""

    def reply(task: type[ClientTask[Any]], message: Message, context: Context) -> Message:
        try:
            return wire.reply(answer(task, message, context), message)
        except Failure as failure:
            return wire.reply(failure, message)

    identify(app := ClientApp())
    for task in tasks:
        category, _, action = task.message_type.partition(".")
        getattr(app, category)(action or "default")(partial(reply, task))
    return app


def read(task: type[ClientTask[Any]], content: RecordDict, client: str) -> tuple[RunConfig, Assignment]:
    """Read what `wire.instructions` wrote."""
    omitted = Omitted.model_validate_json(wire.text(content, "omitted"))
    return _config(wire.text(content, "config")), Assignment(client, wire.decode(content, task), omitted)


_config = lru_cache(maxsize=4)(RunConfig.model_validate_json)
