"""Which function does which task."""

from collections.abc import Callable
from typing import Any

from clients import teacher, training
from clients.site import Site
from fedunlearn.messages import Body, Evaluate, Task, Train
from fedunlearn.purge.messages import Score, Teach

HANDLERS: dict[type[Task], Callable[[Site, Any], Body]] = {
    Train: training.train,
    Evaluate: training.evaluate,
    Teach: teacher.teach,
    Score: teacher.score,
}
