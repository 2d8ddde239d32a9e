"""Updates in 8 bits: a scale for each row of each weight, and rounding that is right on average."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fedunlearn.models.layout import Layout, Slot


def quantise(updates: Tensor, layout: Layout, rng: np.random.Generator) -> dict[str, Tensor]:
    """`updates` has a row for each client. Statistics are few and delicate, and stay in float32."""
    codes = torch.empty((len(updates), layout.weights_size), dtype=torch.int8, device=updates.device)
    stored = {"codes": codes, "statistics": updates[:, layout.weights_size :]}
    for slot in layout.weights:
        values = _as_rows(updates[:, layout.spans[slot]], slot)
        low, high = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
        scale = torch.maximum(high, -low).div_(127).clamp_(min=1e-30)
        # Added before the floor, a uniform draw rounds up with the probability of the fractional part.
        noise = rng.bit_generator.random_raw(-(-values.numel() // 8)).view(np.uint8)[: values.numel()]
        shifted = torch.from_numpy(noise).to(updates.device).view(values.shape).float().add_(0.5).div_(256)
        codes[:, layout.spans[slot]] = shifted.addcdiv_(values, scale).floor_().flatten(1)
        stored[_scales(slot)] = scale
    return stored


class StoredUpdates:
    """One round's updates at either precision, decoded only as far as they are asked for."""

    def __init__(self, stored: Mapping[str, Tensor], layout: Layout, device: torch.device) -> None:
        self._stored, self._layout, self._device = stored, layout, device

    def of_slot(self, slot: Slot, clients: list[int]) -> Tensor:
        """Shaped clients × rows × columns."""
        span = self._layout.spans[slot]
        if "values" in self._stored:
            return _as_rows(self._stored["values"][clients, span], slot).to(self._device)
        codes = _as_rows(self._stored["codes"][clients, span], slot).to(self._device)
        return codes.float().mul_(self._stored[_scales(slot)][clients].to(self._device))

    def whole(self, clients: list[int]) -> Tensor:
        if "values" in self._stored:
            return self._stored["values"][clients].to(self._device)
        updates = torch.empty((len(clients), self._layout.size), device=self._device)
        for slot in self._layout.weights:
            updates[:, self._layout.spans[slot]] = self.of_slot(slot, clients).flatten(1)
        updates[:, self._layout.weights_size :] = self._stored["statistics"][clients]
        return updates


def _as_rows(values: Tensor, slot: Slot) -> Tensor:
    rows = slot.rows if len(slot.shape) > 1 else 1
    return torch.unflatten(values, 1, (rows, slot.size // rows))


def _scales(slot: Slot) -> str:
    return f"scales.{slot.names[0]}"
