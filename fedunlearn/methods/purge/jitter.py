"""Small random shifts of images. Each teacher and student sees so few rows that it would learn them by heart."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from fedunlearn.core.schema import channels_last


@dataclass(frozen=True)
class Jitter:
    pixels: int = 0
    axes: tuple[int, int] = (-2, -1)

    @classmethod
    def for_model(cls, model: nn.Module, shape: tuple[int, ...], share: float) -> Jitter:
        """Choose the jitter: none but for a model with 2-D convolutions, which assumes that shifts keep the class.

        >>> [Jitter.for_model(nn.Conv2d(3, 8, 3), shape, 0.075).pixels for shape in [(28, 28), (64, 64, 3), (1, 8, 8)]]
        [2, 4, 0]
        >>> Jitter.for_model(nn.Linear(28, 10), (28, 28), 0.075).pixels
        0
        """
        if len(shape) not in (2, 3) or not any(isinstance(layer, nn.Conv2d) for layer in model.modules()):
            return cls()
        axes = (-3, -2) if channels_last(shape) else (-2, -1)
        return cls(int(share * min(shape[axis] for axis in axes)), axes)

    def __call__(self, batch: Tensor, rng: np.random.Generator) -> Tensor:
        if not self.pixels:
            return batch
        return batch.roll(rng.integers(-self.pixels, self.pixels + 1, size=2).tolist(), self.axes)
