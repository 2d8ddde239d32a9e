"""Updates as they are stored: in float32, or in 8 bits with a scale for each row of each weight."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedunlearn.core import seeding
from fedunlearn.core.layout import Layout, TensorSpec
from fedunlearn.core.tensors import empty
from fedunlearn.core.update_sum import CPU_BLOCK, blocks

Precision = Literal["int8", "float32", "none"]
Encoded = Mapping[str, Tensor]
"""Tensors that each have a row for each client."""


@dataclass(frozen=True)
class Encoder:
    """Rounds so that the result is right on average. A client's draws depend on `seed` and its own id alone."""

    layout: Layout
    precision: Precision
    seed: int
    device: torch.device

    @property
    def client_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.allocate(1).values())

    def allocate(self, clients: int) -> dict[str, Tensor]:
        layout, device = self.layout, self.device
        if self.precision == "float32":
            return {"values": empty((clients, layout.size), device)}
        return {
            "codes": empty((clients, layout.weights_size), device, np.int8),
            "statistics": empty((clients, layout.size - layout.weights_size), device),
            **{_scales(spec): empty((clients, _height(spec), 1), device) for spec in layout.weights},
        }

    def encode(self, updates: Tensor, clients: Sequence[str], into: Encoded) -> None:
        """Encode `updates`, which has a row for each client. Statistics are few and delicate, and stay in float32."""
        if self.precision == "float32":
            into["values"].copy_(updates)
            return
        layout, stock, keys = self.layout, self._stock, seeding.keys_for(clients)
        into["statistics"].copy_(updates[:, layout.weights_size :])
        firsts = (seeding.uniform(keys, self.seed) * len(stock)).astype(np.int64)
        for spec in layout.weights:
            span, scales = layout.spans[spec], into[_scales(spec)]
            values, codes = _as_rows(updates[:, span], spec), _as_rows(into["codes"][:, span], spec)
            count, rows, columns = values.shape
            for block in blocks(count, rows, columns, self.device):
                part = values[block]
                scale = torch.amax(part.abs(), -1, keepdim=True).div_(127).clamp_(min=1e-30)
                draws = self._draws(firsts[block[0]] + (span.start + block[1].start * columns), part[0].numel())
                scales[block], codes[block] = scale, draws.view(part.shape).addcdiv_(part, scale).floor_()

    def _draws(self, starts: NDArray[np.int64], count: int) -> Tensor:
        """Take `count` uniform draws from each of these places in the stock."""
        period = len(self._stock) // 2
        stock = self._stock if count <= period else self._stock[:period].repeat(count // period + 2)
        return torch.cat([stock[start : start + count] for start in (starts % period).tolist()])

    @cached_property
    def _stock(self) -> Tensor:
        """Added before the floor, a uniform draw rounds up with the probability of the fractional part.

        Drawing costs more than all the rest, so every client reads one stock, from a place of its own.
        """
        period = min(CPU_BLOCK + 1, max(2**12, self.layout.weights_size))
        drawn = np.frombuffer(seeding.generator(self.seed).bytes(period), np.uint8)
        return torch.from_numpy(drawn / np.float32(256) + np.float32(1 / 512)).to(self.device).repeat(2)


def decode(stored: Encoded, rows: Sequence[int], layout: Layout, into: Tensor) -> None:
    """Decode these clients' rows into those of a matrix."""
    values = stored["values" if "values" in stored else "codes"]
    for update, row in zip(into[:, : values.shape[1]], rows, strict=True):
        update.copy_(values[row])
    if "codes" in stored:
        for spec in layout.weights:
            _as_rows(into[:, layout.spans[spec]], spec).mul_(stored[_scales(spec)][list(rows)].to(into.device))
        into[:, layout.weights_size :] = stored["statistics"][list(rows)]


def decode_one(stored: Encoded, row: int, layout: Layout, spec: TensorSpec, device: torch.device) -> Tensor:
    """Decode one weight of one client's update, flat."""
    span = layout.spans[spec]
    if "values" in stored:
        return stored["values"][row, span].to(device)
    scales = stored[_scales(spec)][row].to(device)
    return stored["codes"][row, span].to(device).float().view(len(scales), -1).mul_(scales).flatten()


def _height(spec: TensorSpec) -> int:
    return spec.rows if len(spec.shape) > 1 else 1


def _as_rows(values: Tensor, spec: TensorSpec) -> Tensor:
    return torch.unflatten(values, 1, (_height(spec), spec.size // _height(spec)))


def _scales(spec: TensorSpec) -> str:
    return f"scales.{spec.names[0]}"
