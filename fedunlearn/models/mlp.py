"""A multilayer perceptron for inputs of any shape."""

import math

from torch import Tensor, nn

from fedunlearn.core.schema import Schema
from fedunlearn.models.text import BagOfWords


class Flat(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.unsqueeze(-1).flatten(1).float()


def mlp(schema: Schema) -> nn.Module:
    if schema.tokens:  # a token id is a name, not a quantity
        return BagOfWords(schema)
    return nn.Sequential(
        Flat(),
        nn.Linear(math.prod(schema.shape), 128),
        nn.ReLU(),
        nn.Linear(128, 64),
        nn.ReLU(),
        nn.Linear(64, schema.outputs),
    )
