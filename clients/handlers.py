"""Which function does which task."""

from collections.abc import Callable
from typing import Any

from clients import centroids, teacher, training
from clients.site import Site
from fedunlearn.fedup.messages import Centroids
from fedunlearn.messages import Body, CheckRows, Diverge, Evaluate, Redescribe, Task, Train
from fedunlearn.purge.messages import Score, Teach

Handler = Callable[[Site, Any], Body]

HANDLERS: dict[type[Task], Handler] = {
    Train: training.train,
    Diverge: training.diverge,
    CheckRows: training.check_rows,
    Redescribe: training.describe,
    Centroids: centroids.release,
    Evaluate: training.evaluate,
    Teach: teacher.teach,
    Score: teacher.score,
}
