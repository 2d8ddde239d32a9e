"""The conditions under which the same work gives the same bytes."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Protocol

import torch

from fedunlearn.core.limits import MAX_MACHINE_LENGTH
from fedunlearn.errors import Refused
from fedunlearn.system.processes import environment

GPU_PARAMETERS = 500_000
CUBLAS = "CUBLAS_WORKSPACE_CONFIG"


class Hardware(Protocol):
    """The two settings that change how sums are rounded."""

    @property
    def device(self) -> str: ...

    @property
    def threads(self) -> int: ...


def device(settings: Hardware) -> torch.device:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise Refused('the setting device is "cuda", but torch sees no GPU here.')
    return torch.device("cuda" if settings.device == "cuda" else "cpu")


def chosen_device(settings: Hardware, parameters: int) -> str:
    """Resolve the device `auto`. A small model's kernels take less time than launching them on a GPU does."""
    if settings.device != "auto":
        return settings.device
    return "cuda" if parameters >= GPU_PARAMETERS and torch.cuda.is_available() else "cpu"


def machine(settings: Hardware) -> str:
    """Name the kind of processor and the version of torch. Another of either may round sums differently."""
    return _machine(settings.device == "cuda")


@cache
def _machine(gpu: bool) -> str:
    info = Path("/proc/cpuinfo")
    maker = re.search(r"vendor_id\s*: (\w+)", info.read_text()) if info.exists() else None
    parts = [maker[1] if maker else "", platform.machine(), torch.backends.cpu.get_cpu_capability()]
    processor = torch.cuda.get_device_name() if gpu and torch.cuda.is_available() else " ".join(filter(None, parts))
    return re.sub(r"[^\w .,+()-]", "", f"{processor}, torch {torch.__version__}", flags=re.ASCII)[:MAX_MACHINE_LENGTH]


def cores() -> int:
    """Count the physical cores that this process may use, within any container's quota."""
    import joblib

    return int(joblib.cpu_count(only_physical_cores=True))


@contextmanager
def reproducible(settings: Hardware) -> Iterator[None]:
    """Fix the thread count and the GPU kernels, since both change how sums are rounded."""
    with ExitStack() as undo:
        undo.callback(_use_threads, torch.get_num_threads())
        _use_threads(settings.threads)
        if settings.device == "cuda" and not torch.are_deterministic_algorithms_enabled():
            undo.enter_context(environment({CUBLAS: os.environ.get(CUBLAS, ":4096:8")}))
            undo.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True, warn_only=True)
        yield


def _use_threads(count: int) -> None:
    if count != torch.get_num_threads():
        torch.set_num_threads(count)
