"""Making, joining and checking tensors."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor


def flatten(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([(tensor.to_dense() if tensor.is_sparse else tensor).reshape(-1) for tensor in tensors])


def unflatten(vector: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    """Split `vector` into views, one for each shape."""
    pieces = vector.split([shape.numel() for shape in shapes])
    return [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]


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
    """Allocate a large tensor. NumPy asks for huge pages, and faulting small ones in is slower than most arithmetic."""
    return torch.from_numpy(np.empty(shape, kind)).to(on)


def finite(tensor: torch.Tensor) -> bool:
    """Say whether every value is finite. The sum, or else the extremes, tell that faster than `isfinite`."""
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    return math.isfinite(tensor.sum()) or all(math.isfinite(extreme) for extreme in tensor.aminmax())


def from_bytes(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
