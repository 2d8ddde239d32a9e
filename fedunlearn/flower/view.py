"""The grid as a wrapped app sees it."""

import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from flwr.app import Message
from flwr.serverapp import Grid

PATIENCE_SECONDS = 0.9
"""Flower's strategies look for more nodes once a second."""


@Grid.register
@dataclass(eq=False)
class NodeView:
    """Shows only some of a grid's nodes, and sends nothing to the others.

    A strategy may wait for more nodes than can ever come, now that some are forgotten. It is then shown `stand_ins`.
    """

    grid: Any
    nodes: Callable[[], Collection[int]]
    stand_ins: Callable[[], Collection[int]]
    most: int | None = None
    """How many nodes there can be at most, where that is fewer than the app was written for."""
    everyone: bool = False
    """Whether the sampling has been done, so that the strategy is to address every node."""
    on_send: Callable[[Message], None] = lambda message: None
    _first_look: float | None = field(default=None, init=False)

    def get_node_ids(self) -> list[int]:
        now = time.monotonic()
        self._first_look = self._first_look or now
        return [*self.nodes(), *(self.stand_ins() if now - self._first_look > PATIENCE_SECONDS else ())]

    def get_nodes(self) -> list[Any]:
        shown = set(self.nodes())
        return [node for node in self.grid.get_nodes() if node.node_id in shown]

    def push_messages(self, messages: Iterable[Message]) -> Any:
        return self.grid.push_messages(self._allowed(messages))

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Any:
        allowed, self._first_look = self._allowed(messages), None
        return self.grid.send_and_receive(allowed, timeout=timeout) if allowed else []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.grid, name)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _allowed(self, messages: Iterable[Message]) -> list[Message]:
        given = list(messages)
        shown = set(self.nodes()) if given else set()
        for message in given:
            self.on_send(message)
        return [message for message in given if message.metadata.dst_node_id in shown]
