"""Small convolutional networks: LeNet with and without BatchNorm, a wider one, and a residual one."""

import math

import torch
from torch import Tensor, nn

from fedunlearn.core.schema import Schema, channels_first, channels_last
from fedunlearn.errors import Refused
from fedunlearn.standalone.images import BUILT_IN_SIDE


class Images(nn.Module):
    """Converts grey, channels-first or channels-last images to channels-first floats."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.grey, self.last = len(shape) == 2, channels_last(shape)
        if len(shape) not in (2, 3):
            raise Refused(f'a convolutional model needs images, but rows have shape {shape}. Try "mlp".')
        self.channels, self.height, self.width = channels_first(shape)

    def forward(self, x: Tensor) -> Tensor:
        return (x.unsqueeze(1) if self.grey else x.permute(0, 3, 1, 2) if self.last else x).float()


class Interleaved(Images):
    """Also stores each pixel's channels together, which nearly halves the time of wide convolutions on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)


def cnn(schema: Schema, batch_norm: bool = True) -> nn.Module:
    images = Images(schema.shape)
    shrink, sides = _shrunk(images)
    padding = 2 if min(sides) < 20 else 0
    layers: list[nn.Module] = [images, *shrink]
    for inputs, outputs in ((images.channels, 6), (6, 16)):
        layers.append(nn.Conv2d(inputs, outputs, 5, padding=padding))
        layers += [nn.BatchNorm2d(outputs)] if batch_norm else []
        layers += [nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True)]
        sides = [(side + 2 * padding - 3) // 2 for side in sides]
    dense = nn.Linear(16 * sides[0] * sides[1], 120)
    return nn.Sequential(*layers, nn.Flatten(), dense, nn.ReLU(), nn.Linear(120, schema.outputs))


def wide_cnn(schema: Schema) -> nn.Module:
    images = Interleaved(schema.shape)
    shrink, sides = _shrunk(images)
    layers: list[nn.Module] = [images, *shrink]
    for inputs, outputs in ((images.channels, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
        sides = [math.ceil(side / 2) for side in sides]
    dense = nn.Linear(64 * sides[0] * sides[1], 128)
    return nn.Sequential(*layers, nn.Flatten(), dense, nn.ReLU(), nn.Linear(128, schema.outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _convolution(inputs, outputs, 3, stride), nn.ReLU(), _convolution(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Identity() if (inputs, stride) == (outputs, 1) else _convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.body(x) + self.shortcut(x)
        return total.relu()


def resnet(schema: Schema) -> nn.Module:
    """Build a ten-layer residual network with BatchNorm, for small images."""
    images = Images(schema.shape)
    side = min(images.height, images.width)
    stride = 1 if side < 20 else 2 if side < 96 else 4
    return nn.Sequential(
        images,
        _convolution(images.channels, 16, max(3, stride + 1), stride),
        nn.ReLU(),
        Block(16, 16, 1),
        Block(16, 32, 2),
        Block(32, 32, 1),
        Block(32, 64, 2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, schema.outputs),
    )


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


def _shrunk(images: Images) -> tuple[list[nn.Module], list[int]]:
    """Make the layers that average large images down, or the dense layer, which is logged each round, would be huge."""
    sides = [images.height, images.width]
    factor = math.ceil(max(sides) / BUILT_IN_SIDE)
    return [nn.AvgPool2d(factor, ceil_mode=True)] * (factor > 1), [math.ceil(side / factor) for side in sides]
