"""A small U-Net (Ronneberger et al., 2015), for images of any size."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedunlearn.core.schema import Schema
from fedunlearn.models.cnn import Interleaved

WIDTHS = (8, 16, 32)
GAIN = 4.0
"""So few channels feed the logits that without it they would grow too slowly at the usual learning rates."""


class UNet(nn.Module):
    """It normalises within each image, since BatchNorm's statistics would differ from site to site."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.images = Interleaved(schema.shape)
        self.down = nn.ModuleList(map(_block, (self.images.channels, *WIDTHS), WIDTHS, strict=False))
        self.up = nn.ModuleList(
            _block(below + width, width) for below, width in zip(WIDTHS[:0:-1], WIDTHS[-2::-1], strict=True)
        )
        self.classifier = nn.Conv2d(WIDTHS[0], schema.outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.down[0](self.images(x))]
        for block in self.down[1:]:
            levels.append(block(F.max_pool2d(levels[-1], 2, ceil_mode=True)))
        x = levels.pop()
        for block, across in zip(self.up, reversed(levels), strict=True):
            x = block(torch.cat([F.interpolate(x, across.shape[2:]), across], 1))
        logits: Tensor = self.classifier(x) * GAIN
        return logits


def _block(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.ReLU())
