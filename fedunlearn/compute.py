"""The conditions under which the same work gives the same bytes."""

import math
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import torch

from fedunlearn.errors import Refused
from fedunlearn.settings.definition import Settings

GPU_PARAMETERS = 500_000
MACHINE_LENGTH = 100


def device(settings: Settings) -> torch.device:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise Refused('the setting device is "cuda", but torch sees no GPU here.')
    return torch.device("cuda" if settings.device == "cuda" else "cpu")


def chosen_device(settings: Settings, parameters: int) -> str:
    """What `auto` comes to. A small model's kernels take less time than launching them on a GPU does."""
    if settings.device != "auto":
        return settings.device
    return "cuda" if parameters >= GPU_PARAMETERS and torch.cuda.is_available() else "cpu"


def machine(settings: Settings) -> str:
    """The kind of processor and the version of torch. Another of either may round sums differently."""
    return _machine(settings.device == "cuda")


@cache
def _machine(gpu: bool) -> str:
    info = Path("/proc/cpuinfo")
    maker = re.search(r"vendor_id\s*: (\w+)", info.read_text()) if info.exists() else None
    parts = [maker[1] if maker else "", platform.machine(), torch.backends.cpu.get_cpu_capability()]
    processor = torch.cuda.get_device_name() if gpu and torch.cuda.is_available() else " ".join(filter(None, parts))
    return re.sub(r"[^\w .,+()-]", "", f"{processor}, torch {torch.__version__}", flags=re.ASCII)[:MACHINE_LENGTH]


def cores() -> int:
    """That this process may use, within any container's quota."""
    import joblib

    return int(joblib.cpu_count(only_physical_cores=True))


@contextmanager
def reproducible(settings: Settings) -> Iterator[None]:
    """Fix the thread count and the GPU kernels, since both change how sums are rounded."""
    threads = torch.get_num_threads()
    _use_threads(settings.threads)
    if settings.device == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        _use_threads(threads)


def _use_threads(count: int) -> None:
    if count != torch.get_num_threads():
        torch.set_num_threads(count)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's global generators, which initial weights and dropout use, and put them back after."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        yield


def empty(shape: tuple[int, ...], on: torch.device, kind: type[np.number] = np.float32) -> torch.Tensor:
    """For large tensors. NumPy asks for huge pages, and faulting small ones in takes longer than most arithmetic."""
    return torch.from_numpy(np.empty(shape, kind)).to(on)


def finite(tensor: torch.Tensor) -> bool:
    """The extremes show any NaN or infinity, and finding them is several times faster than `isfinite`."""
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    return all(math.isfinite(extreme) for extreme in tensor.aminmax())
