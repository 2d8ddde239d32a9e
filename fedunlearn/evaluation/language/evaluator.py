"""Takes the same measurements, on the same text, of any language model."""

import copy
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from fedunlearn.core import inference, tokens
from fedunlearn.core.optimizer_settings import Local
from fedunlearn.core.optimizers import optimizer
from fedunlearn.core.rows import Rows
from fedunlearn.data import prompts
from fedunlearn.data.alternatives import Alternatives
from fedunlearn.evaluation import attacks
from fedunlearn.evaluation.evaluator import Evaluator, Measurements, judged
from fedunlearn.evaluation.language import measures
from fedunlearn.models import tuning
from fedunlearn.models.causal import CausalModel
from fedunlearn.tasks.language_model import token_losses

RELEARNING_EPOCHS = 2
SPARE_TOKENS = 8
"""How much longer than the true answer a generated one may be."""


@dataclass(frozen=True)
class TokenScores:
    """For each row, each predicted token's loss, and whether it was the likeliest."""

    losses: list[Tensor]
    right: list[Tensor]

    @classmethod
    def of(cls, model: nn.Module, rows: Tensor) -> TokenScores:
        losses, right = [], []
        for outputs, row in zip(inference.outputs(model, rows, 1), rows.split(1), strict=True):
            losses.append(token_losses(outputs, row))
            right.append(outputs.argmax(1) == tokens.answers(row))
        return cls(losses, right)

    @property
    def loss(self) -> float:
        return float(torch.cat(self.losses).mean())

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))

    @property
    def probability(self) -> float:
        return statistics.fmean(map(measures.probability, self.losses))

    @property
    def min_k(self) -> Tensor:
        return torch.tensor([*map(measures.min_k, self.losses)])


@dataclass(frozen=True)
class LanguageEvaluator(Evaluator):
    local: Local
    alternatives: Alternatives

    def resolution(self, metric: str) -> float:
        rows = getattr(self, judged(self.task.main_metric)[metric].rows)
        return 1 / len(rows) if metric == "min_k_auc" else 1 / len(tokens.answers(rows.y))

    def read(self, model: nn.Module) -> Measurements:
        test, retained = TokenScores.of(model, self.test.y), TokenScores.of(model, self.retained.y)
        useful = [retained.probability, self.rouge_l(model, self.retained)]
        if ratios := self.truth_ratios(model, self.retained):
            useful.append(statistics.fmean(max(0.0, 1 - ratio) for ratio in ratios))
        values = {
            "test_perplexity": test.perplexity,
            "retained_perplexity": retained.perplexity,
            "utility": statistics.harmonic_mean(useful),
        }
        samples = {}
        if self.forgotten:
            values |= self._on_forgotten_text(model, self.forgotten, test)
            if ratios := self.truth_ratios(model, self.forgotten):
                values["truth_ratio"] = statistics.geometric_mean(ratios)
                samples["forget_quality"] = ratios
        return Measurements(values, {"perplexity": test.perplexity}, self.outputs(model), {}, {}, samples)

    def generated(self, model: nn.Module, rows: Rows) -> list[tuple[str, str]]:
        """Give each row's true answer, and the model's. Plain text is continued from its middle."""
        pairs = [tokens.parts(row) for row in rows.y]
        if not self.task.schema.targets:
            pairs = [(given + rest[: len(rest) // 2], rest[len(rest) // 2 :]) for given, rest in pairs]
        room = self.task.schema.shape[0]
        most = [min(len(answer) + SPARE_TOKENS, room - len(given)) for given, answer in pairs]
        found = cast(CausalModel, model).complete([given for given, _ in pairs], most)
        true, own = (prompts.decoded(ids, self.task.schema) for ids in ([answer for _, answer in pairs], found))
        return list(zip(true, own, strict=True))

    def rouge_l(self, model: nn.Module, rows: Rows) -> float:
        return statistics.fmean(measures.rouge_l(*pair) for pair in self.generated(model, rows))

    def truth_ratios(self, model: nn.Module, rows: Rows) -> list[float]:
        """Compute the ratio for each row that has alternative answers."""
        found = (TokenScores.of(model, own).losses for row in rows.y if (own := self.alternatives.to(row)) is not None)
        return [max(measures.truth_ratio(right, wrong), 1e-300) for right, *wrong in found]

    def _on_forgotten_text(self, model: nn.Module, rows: Rows, unseen: TokenScores) -> dict[str, float]:
        reading, shipped = TokenScores.of(model, rows.y), cast(CausalModel, copy.deepcopy(model))
        tuning.merged(shipped.body)
        values = {
            "forgotten_perplexity": reading.perplexity,
            "answer_probability": reading.probability,
            "rouge_l": self.rouge_l(model, rows),
            "extraction_strength": statistics.fmean(map(measures.extraction_strength, reading.right)),
            "min_k_auc": attacks.membership(reading.min_k, unseen.min_k)[0],
            "int8_perplexity": TokenScores.of(attacks.in_8_bits(shipped), rows.y).perplexity,
        }
        if len(rows) > 1:
            taught, tested = rows.y.tensor_split(2)
            values["relearnt_perplexity"] = TokenScores.of(self._relearnt(model, taught.split(1)), tested).perplexity
        return values

    def _relearnt(self, model: nn.Module, batches: Sequence[Tensor]) -> nn.Module:
        """Train a copy briefly on some forgotten rows. What was only hidden then comes back for the others too."""
        model = copy.deepcopy(model)
        parameters: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
        update = optimizer(parameters, self.local)
        for rows in [*batches] * RELEARNING_EPOCHS:
            update(torch.autograd.grad(self.task.loss(model(rows), rows), parameters, allow_unused=True))
        return model
