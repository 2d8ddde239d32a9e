"""What a wrapped strategy can learn only from the calls that led to it, as Flower tells it none of this."""

import dis
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from flwr.server import LegacyContext
from flwr.serverapp import ServerApp
from flwr.supercore.task_identity import TaskIdentity


def allow_messages() -> None:
    """Stand in for a task of Flower's where there is none, as it makes messages only inside one."""
    for name in ("task_id", "run_id", "node_id"):
        if getattr(TaskIdentity, f"_{name}") is None:
            setattr(TaskIdentity, name, 1)


def run_config() -> dict[str, Any]:
    """Find the run config of the ServerApp that is running in this thread, if one is."""
    apps = (frame for frame in _frames() if frame.f_code is ServerApp.__call__.__code__)
    return next((dict(frame.f_locals["context"].run_config) for frame in apps), {})


def planned_rounds() -> tuple[int, float | None] | None:
    """Find the rounds and the timeout of the older API's server or workflow that is running in this thread."""
    for frame in _frames():
        if frame.f_code.co_name == "fit" and isinstance(rounds := frame.f_locals.get("num_rounds"), int):
            return rounds, frame.f_locals.get("timeout")
        if "context" in frame.f_code.co_varnames and isinstance(found := frame.f_locals.get("context"), LegacyContext):
            return found.config.num_rounds, found.config.round_timeout
    return None


def at_end_of_server_app(callback: Callable[[bool], None]) -> None:
    """Call back when the main function of this thread's ServerApp ends, and say whether it returned.

    Flower stops the run and its nodes after that, and has no hook that a strategy could reach.
    """
    pairs = itertools.pairwise(_frames())
    main = next((frame for frame, caller in pairs if caller.f_code is ServerApp.__call__.__code__), None)
    before = sys.getprofile()

    def watch(frame: FrameType, event: str, value: object) -> None:
        if frame is main and event == "return":
            sys.setprofile(before if callable(before) else None)
            callback(dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"))

    if main:
        sys.setprofile(watch)


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back
