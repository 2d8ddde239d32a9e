"""How a logged gradient is stored."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Storage = Literal["full", "bfloat16", "int8"]

_BLOCK = 64


@dataclass(frozen=True)
class Packed:
    values: Tensor
    scales: Tensor | None = None

    def unpack(self, like: Tensor) -> Tensor:
        values = self.values.to(like)
        if self.scales is None:
            return values
        roots = values / 127
        return (roots * roots.abs() * self.scales.to(like)).flatten()[: len(like)]

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.scales is None else self.scales.nbytes)


def pack(gradient: Tensor, storage: Storage, device: torch.device) -> Packed:
    """`int8` keeps signed square roots: Adam magnifies the small entries, which a linear scale would zero."""
    if storage != "int8":
        return Packed(gradient.to(device, torch.bfloat16 if storage == "bfloat16" else None))
    blocks = torch.nn.functional.pad(gradient, (0, -len(gradient) % _BLOCK)).view(-1, _BLOCK)
    sizes = blocks.abs()
    scales = sizes.amax(1, keepdim=True).clamp_(min=torch.finfo(gradient.dtype).tiny)
    roots = sizes.div_(scales).sqrt_().mul_(127).round_().copysign_(blocks)
    return Packed(roots.to(torch.int8).to(device), scales.to(device))
