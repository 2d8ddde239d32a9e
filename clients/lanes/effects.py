"""Finding what a forward pass does besides computing on tensors. A recording of it would leave that out."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import nn

TRUSTED = {"torch", "fedunlearn"}
PURE = {"math", "itertools", "operator", "_operator"}
PURE_BUILTINS = {"abs", "all", "any", "getattr", "hasattr", "isinstance", "iter", "len", "max", "min", "next", "sum"}


@contextmanager
def side_effects(model: nn.Module) -> Iterator[list[str]]:
    """Watch a forward pass. Once the block ends, the list says what else it did, such as print or look at a file."""
    effects, before, profiler = list[str](), _state(model), sys.getprofile()

    def watch(frame: FrameType, event: str, called: Any) -> None:
        if event == "call" and _is_users(frame.f_back) and not _is_users(frame) and _package(frame) not in TRUSTED:
            effects.append(f"it calls {frame.f_code.co_qualname}")
        elif event == "c_call" and _is_users(frame) and not _is_pure(called):
            effects.append(f"it calls {called.__qualname__}")

    collecting = gc.isenabled()
    gc.disable()  # a collection runs other code at no fixed time, and workers would then disagree about the model
    sys.setprofile(watch)
    try:
        yield effects
    finally:
        sys.setprofile(profiler)
        if collecting:
            gc.enable()
    if _state(model) != before:
        effects.append("it keeps a state of its own")


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_users(frame: FrameType | None) -> bool:
    return bool(frame and (package := _package(frame)) not in TRUSTED and package not in sys.stdlib_module_names)


def _is_pure(function: Any) -> bool:
    owner, package = function.__self__, str(function.__module__).partition(".")[0]
    if package == "builtins":
        return function.__name__ in PURE_BUILTINS
    return package in TRUSTED | PURE or isinstance(owner, torch.Tensor | list | tuple | dict | str)


def _state(model: nn.Module) -> object:
    """Take the attributes and globals of the model's code."""
    own: set[Any] = {kind for kind in map(type, model.modules()) if not kind.__module__.startswith("torch.")}
    spaces = [*map(vars, [*model.modules(), *own]), *(getattr(kind.forward, "__globals__", {}) for kind in own)]
    return [(name, _summary(value)) for space in spaces for name, value in space.items() if name[:2] != "__"]


def _summary(value: object) -> object:
    if isinstance(value, int | float | str):
        return value
    return len(value) if isinstance(value, list | dict | set) else id(value)
