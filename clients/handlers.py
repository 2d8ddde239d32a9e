"""Which function does which task. The same ones run on every backend and at real sites."""

from collections.abc import Callable, Mapping
from typing import Any

from fedunlearn.clients import training
from fedunlearn.clients.site import Site
from fedunlearn.core.messages import Body, ClientTask, Evaluate, Locate, Redescribe, Train
from fedunlearn.methods import table

Handlers = Mapping[type[ClientTask[Any]], Callable[[Site, Any], Body]]
HANDLERS: Handlers = {
    Train: training.train,
    Locate: training.locate,
    Redescribe: training.describe,
    Evaluate: training.evaluate,
    **{task: handler for name in table.HANDLERS for task, handler in table.part(name).items()},
}


def handle[T](
    site: Site, task: ClientTask[Any], handlers: Mapping[type[ClientTask[Any]], Callable[[Site, Any], T]]
) -> T:
    site.data.check()
    site.data.save()
    return handlers[type(task)](site, task)
