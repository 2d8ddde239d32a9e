"""Adapters under the names that runs of `encoder_version` 3 and earlier stored. peft does their arithmetic."""

from typing import Any

from torch import Tensor, nn

from fedunlearn.models import tuning


class Renamed(nn.Module):
    peft_layer: Any

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.frozen, self.down, self.up = layer.base_layer, layer.lora_A["default"], layer.lora_B["default"]
        vars(self)["peft_layer"] = layer  # as a child, it would list the same tensors under its own names too

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.peft_layer(x)
        return total


def rename(body: nn.Module) -> None:
    for name, layer in tuning.adapters(body).items():
        body.set_submodule(name, Renamed(layer))
