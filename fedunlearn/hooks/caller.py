"""Telling a function of the caller's own process, as `on_event` asks.

It shares torch's generators with training, so it runs between steps and never beside one.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import torch

from fedunlearn.errors import Refused
from fedunlearn.hooks import events
from fedunlearn.storage.folder import RunFolder
from fedunlearn.system import compute, generators
from fedunlearn.system.console import logger

OnEvent = Callable[[events.Event], object]
TURN_SECONDS, REST = 0.02, 50
"""A function that overruns its turn waits `REST` times as long for the next, or until the work has ended."""

_between_steps_of: ContextVar[Path | None] = ContextVar("between steps of", default=None)


@contextmanager
def telling(
    folder: RunFolder, on_event: OnEvent | None, since: events.Cursor | None = None
) -> Iterator[Callable[[], None]]:
    """Tell of what happens during the block: whenever the function that it is given is called, and at its end."""
    if _between_steps_of.get() == folder.path:
        raise Refused("on_event cannot wait for work on its own run, which waits for it. Queue it with `submit`.")
    if not on_event:
        yield lambda: None
        return
    turns = Turns(folder, on_event, since or events.Cursor.latest(folder))
    try:
        yield turns.take
    except Exception:
        turns.finish()
        raise
    turns.finish()


class Turns:
    def __init__(self, folder: RunFolder, on_event: OnEvent, since: events.Cursor) -> None:
        self._folder, self._on_event = folder, on_event
        self._cursor, self._next_turn = since, 0.0

    def take(self) -> None:
        if (started := time.monotonic()) < self._next_turn:
            return
        marked = _between_steps_of.set(self._folder.path)
        try:
            self._tell(started + TURN_SECONDS)
        finally:
            _between_steps_of.reset(marked)
        if (took := time.monotonic() - started) > TURN_SECONDS:
            self._next_turn = time.monotonic() + REST * took

    def finish(self) -> None:
        self._tell(float("inf"))

    def _tell(self, deadline: float) -> None:
        while found := events.after(self._folder, self._cursor):
            for each, cursor in found:
                self._cursor = cursor
                self._call(each)
                if time.monotonic() > deadline:
                    return

    def _call(self, event: events.Event) -> None:
        """Call the function, and put back the generators and the switches that training depends on."""
        settings, gradients = self._folder.settings, torch.is_grad_enabled()
        try:
            with generators.privately_seeded(), compute.reproducible(settings), torch.set_grad_enabled(gradients):
                self._on_event(event)
        except Exception, SystemExit:
            logger.exception("on_event failed on %s, and the work goes on.", event["id"])
