"""LeNet-sized convolutional networks, with and without BatchNorm."""

from torch import Tensor, nn

from fedunlearn.data.schema import Schema
from fedunlearn.errors import Refused


def channels_last(shape: tuple[int, ...]) -> bool:
    """
    >>> channels_last((32, 32, 3)), channels_last((3, 32, 32)), channels_last((28, 28))
    (True, False, False)
    """
    return len(shape) == 3 and shape[2] <= 4 < shape[0]


class Images(nn.Module):
    """Grey, channels-first or channels-last images, as channels-first floats."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.grey, self.last = len(shape) == 2, channels_last(shape)
        if len(shape) not in (2, 3):
            raise Refused(f'a convolutional model needs images, but rows have shape {shape}. Try "mlp".')
        self.channels, self.height, self.width = (
            (1, *shape) if self.grey else (shape[2], *shape[:2]) if self.last else shape
        )

    def forward(self, x: Tensor) -> Tensor:
        return (x.unsqueeze(1) if self.grey else x.permute(0, 3, 1, 2) if self.last else x).float()


def cnn(schema: Schema, batch_norm: bool = True) -> nn.Module:
    images = Images(schema.shape)
    sides = [images.height, images.width]
    padding = 2 if min(sides) < 20 else 0
    layers: list[nn.Module] = [images]
    for inputs, outputs in ((images.channels, 6), (6, 16)):
        layers.append(nn.Conv2d(inputs, outputs, 5, padding=padding))
        layers += [nn.BatchNorm2d(outputs)] if batch_norm else []
        layers += [nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True)]
        sides = [(side + 2 * padding - 3) // 2 for side in sides]
    return nn.Sequential(
        *layers,
        nn.Flatten(),
        nn.Linear(16 * sides[0] * sides[1], 120),
        nn.ReLU(),
        nn.Linear(120, len(schema.classes)),
    )


def lenet(schema: Schema) -> nn.Module:
    return cnn(schema, batch_norm=False)
