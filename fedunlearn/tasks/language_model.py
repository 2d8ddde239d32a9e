"""The next token of a text. Outputs are logits for each token that is predicted, one row's after another's."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from fedunlearn.core import tokens
from fedunlearn.core.task import Sum, Sums, Task
from fedunlearn.data.prompts import NextTokens, vocabulary

MAX_LOSS = 30.0
"""The most that a token counts for in a perplexity, which bounds what a site can claim."""


class LanguageModelling(Task):
    targets = NextTokens()
    main_metric = "perplexity"

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The largest output that a row can have."""
        return self.schema.shape[0] - 1, vocabulary(self.schema)

    def shape_for(self, x: Tensor) -> tuple[int, ...]:
        return int(tokens.predicted(x).sum()), self.output_shape[1]

    @property
    def summed(self) -> Mapping[str, Sum]:
        return {"loss": Sum(most=MAX_LOSS * self.schema.shape[0]), "tokens": Sum(most=self.schema.shape[0])}

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, tokens.answers(targets))

    def sums(self, outputs: Tensor, targets: Tensor) -> Sums:
        return {"loss": token_losses(outputs, targets).clamp(max=MAX_LOSS).sum(), "tokens": torch.tensor(len(outputs))}

    def metrics(self, rows: int, sums: Sums) -> dict[str, float]:
        if not sums["tokens"]:
            return {}
        return {"perplexity": math.exp(min(MAX_LOSS, float(sums["loss"] / sums["tokens"])))}

    def divergence(self, outputs: Tensor, reference: Tensor) -> float:
        """Average KL(reference ‖ outputs) over tokens."""
        ours, theirs = outputs.log_softmax(1), reference.log_softmax(1)
        return max(0.0, float(F.kl_div(ours, theirs, log_target=True, reduction="batchmean")))

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1)

    def fit(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return torch.stack([-own.mean() for own in tokens.by_row(token_losses(outputs, targets), targets)])


def token_losses(outputs: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(outputs, tokens.answers(targets), reduction="none")
