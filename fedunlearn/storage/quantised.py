"""Updates in 8 bits: a scale for each row of each weight, and rounding that is right on average."""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from fedunlearn.core.layout import Layout, TensorSpec
from fedunlearn.core.tensors import empty

BLOCK = 2**17
"""Values that are worked on at once, so that they stay in the processor's cache."""


def quantise(updates: Tensor, layout: Layout, rng: np.random.Generator) -> dict[str, Tensor]:
    """Encode `updates`, which has a row for each client. Statistics are few and delicate, and stay in float32."""
    codes = empty((len(updates), layout.weights_size), updates.device, np.int8)
    stored = {"codes": codes, "statistics": updates[:, layout.weights_size :]}
    # Added before the floor, a uniform draw rounds up with the probability of the fractional part. Drawing costs more
    # than all the rest, so each block takes its draws from a random place in one stock.
    widest = max(min(BLOCK, codes.numel()), *(spec.size // _height(spec) for spec in layout.weights))
    stock = torch.from_numpy(np.frombuffer(rng.bytes(2 * widest), np.uint8) / np.float32(256) + np.float32(1 / 512))
    stock = stock.to(updates.device)
    for spec in layout.weights:
        values, into = (_as_rows(whole[:, layout.spans[spec]], spec) for whole in (updates, codes))
        stored[_scales(spec)] = scales = updates.new_empty((*values.shape[:2], 1))
        for block in _blocks(*values.shape):
            part, start = values[block], rng.integers(widest)
            scales[block] = scale = part.abs().amax(-1, keepdim=True).div_(127).clamp_(min=1e-30)
            into[block] = torch.addcdiv(stock[start : start + part.numel()].view(part.shape), part, scale).floor_()
    return stored


def stored_bytes(layout: Layout) -> int:
    """Count the bytes that one client's update takes on disk."""
    scales = sum(map(_height, layout.weights))
    return layout.weights_size + 4 * (scales + layout.size - layout.weights_size)


def _blocks(clients: int, rows: int, columns: int) -> Iterator[tuple[slice, slice]]:
    across, down = max(1, BLOCK // (rows * columns)), max(1, BLOCK // columns)
    for client, row in itertools.product(range(0, clients, across), range(0, rows, down)):
        yield slice(client, client + across), slice(row, row + down)


class StoredUpdates:
    """One round's updates at either precision, decoded only as far as they are asked for."""

    def __init__(self, stored: Mapping[str, Tensor], layout: Layout, device: torch.device) -> None:
        self._stored, self._layout, self._device = stored, layout, device

    @property
    def exchange(self) -> bytes:
        return self._stored["exchange"].numpy().tobytes() if "exchange" in self._stored else b""

    def of(self, client: int, spec: TensorSpec) -> Tensor:
        """Decode one weight of one client's update, flat."""
        span = self._layout.spans[spec]
        if "values" in self._stored:
            return self._stored["values"][client, span].to(self._device)
        scales = self._stored[_scales(spec)][client].to(self._device)
        return self._stored["codes"][client, span].to(self._device).float().view(len(scales), -1).mul_(scales).flatten()

    def whole(self, clients: list[int]) -> Tensor:
        if "values" in self._stored:
            return self._stored["values"][clients].to(self._device)
        updates = empty((len(clients), self._layout.size), self._device)
        for update, client in zip(updates, clients, strict=True):
            update[: self._layout.weights_size] = self._stored["codes"][client]
        for spec in self._layout.weights:
            scales = self._stored[_scales(spec)][clients].to(self._device)
            _as_rows(updates[:, self._layout.spans[spec]], spec).mul_(scales)
        updates[:, self._layout.weights_size :] = self._stored["statistics"][clients]
        return updates


def _height(spec: TensorSpec) -> int:
    return spec.rows if len(spec.shape) > 1 else 1


def _as_rows(values: Tensor, spec: TensorSpec) -> Tensor:
    return torch.unflatten(values, 1, (_height(spec), spec.size // _height(spec)))


def _scales(spec: TensorSpec) -> str:
    return f"scales.{spec.names[0]}"
