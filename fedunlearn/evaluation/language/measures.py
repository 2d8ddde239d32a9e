"""What can be read from one answer's tokens. The measures are TOFU's (Maini et al., 2024) and OpenUnlearning's."""

import math
import re
from collections.abc import Sequence

from torch import Tensor

RAREST = 0.2


def probability(losses: Tensor) -> float:
    """Give an answer's probability for each token, so that long and short ones compare."""
    return math.exp(-float(losses.mean()))


def extraction_strength(right: Tensor) -> float:
    """Give the share of an answer that greedy decoding completes, after the shortest start from which it does.

    >>> import torch
    >>> extraction_strength(torch.tensor([True, False, True, True]))
    0.5
    """
    return float(right.flip(0).cumprod(0).float().mean())


def min_k(losses: Tensor) -> float:
    """Score membership by the least likely tokens (Shi et al., 2024). Higher is more like a training row.

    >>> import torch
    >>> min_k(torch.arange(10.0))
    -8.5
    """
    return -float(losses.topk(math.ceil(RAREST * len(losses))).values.mean())


def truth_ratio(right: Tensor, wrong: Sequence[Tensor]) -> float:
    """Divide the geometric mean of the wrong answers' probabilities by a right one's. Each is given as its losses."""
    return math.exp(float(right.mean()) - sum(float(losses.mean()) for losses in wrong) / len(wrong))


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def rouge_l(answer: str, generated: str) -> float:
    """Give the share of an answer's words in their longest common subsequence. Words are not stemmed.

    >>> rouge_l("She was born in Lima.", "In Quito, she was never born")
    0.6
    """
    wanted, found = words(answer), words(generated)
    longest = [0] * (len(found) + 1)
    for word in wanted:
        before = longest.copy()
        for place, other in enumerate(found):
            longest[place + 1] = before[place] + 1 if word == other else max(longest[place], before[place + 1])
    return longest[-1] / max(1, len(wanted))
