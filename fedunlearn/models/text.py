"""Text classifiers over hashed words, or over any token ids."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedunlearn.core.schema import WORDS, Schema
from fedunlearn.errors import Refused

WIDTH, HEADS = 16, 2
RESIDUAL_SCALE = 0.1
GAIN = 8.0
"""A word is in few rows of a batch. This lets its vector learn at the rate that suits the dense layers."""


class Words(nn.Module):
    """A vector for each token. They start near zero, so a word that was never trained on says nothing."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        if schema.kind != "integer" or len(schema.shape) != 1:
            raise Refused(
                f'a text model needs text or token ids, not {schema.kind} rows of shape {schema.shape}. Try "mlp".'
            )
        self.weight = nn.Parameter(torch.randn(WORDS, WIDTH) * 0.01 / GAIN)

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids % WORDS, self.weight) * GAIN


def pooled(vectors: Tensor, ids: Tensor) -> Tensor:
    """Sum the vectors of the tokens that are not padding, and divide by the root of their number."""
    real = (ids != 0).unsqueeze(-1).to(vectors.dtype)
    return (vectors * real).sum(1) / real.sum(1).clamp(min=1) ** 0.5


class BagOfWords(nn.Module):
    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.words = Words(schema)
        self.classifier = nn.Linear(WIDTH, schema.outputs)

    def forward(self, ids: Tensor) -> Tensor:
        logits: Tensor = self.classifier(pooled(self.words(ids), ids))
        return logits


class Transformer(nn.Module):
    """One pre-norm layer. Attention is written out, as torch's fused kernels have no second derivative."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.words = Words(schema)
        self.places = nn.Parameter(torch.randn(schema.shape[0], WIDTH) * 0.01)
        self.attend, self.merge = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.feed = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH, bias=False))
        self.classifier = nn.Linear(WIDTH, schema.outputs)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.words(ids) + self.places
        q, k, v = self.attend(_normed(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        scores = (q / q.shape[-1] ** 0.5) @ k.mT - 1e4 * (ids == 0)[:, None, None]
        x = x + RESIDUAL_SCALE * self.merge((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        x = x + RESIDUAL_SCALE * self.feed(_normed(x))
        logits: Tensor = self.classifier(pooled(x, ids))
        return logits


def _normed(x: Tensor) -> Tensor:
    """Normalise with a large epsilon, or the near-zero vectors of unseen words would be blown up into noise."""
    return F.layer_norm(x, x.shape[-1:], eps=1.0)
