"""Which function does which task."""

from collections.abc import Callable
from typing import Any

from clients import training
from clients.site import Site
from fedunlearn.messages import Body, Evaluate, Task, Train

HANDLERS: dict[type[Task], Callable[[Site, Any], Body]] = {
    Train: training.train,
    Evaluate: training.evaluate,
}
