"""A ten-layer residual network with BatchNorm, for small images."""

from torch import Tensor, nn

from fedunlearn.core.schema import Schema
from fedunlearn.models.cnn import Images


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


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
        nn.Linear(64, len(schema.classes)),
    )
