"""A language model's rows. One array is both its input and its target.

A token that is to be predicted is its own id. One that is only given, as a prompt's is, is negative, as is padding.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

PADDING = -1


def row(given: Sequence[int], answer: Sequence[int], length: int) -> list[int]:
    """Lay out a row, cut or padded to `length`.

    >>> row(given=[0, 7], answer=[5], length=4)
    [-2, -9, 5, -1]
    """
    marked = [*(-2 - token for token in given), *answer][:length]
    return marked + [PADDING] * (length - len(marked))


def ids(rows: Tensor) -> Tensor:
    """Give the token ids, up to the end of the longest row. Padding becomes 0, which no earlier token attends to."""
    rows = rows[:, : int((rows != PADDING).sum(1).max())]
    return torch.where(rows < 0, -2 - rows, rows).clamp(min=0)


def predicted(rows: Tensor) -> Tensor:
    """Mark the places whose next token is to be predicted."""
    return rows[:, 1:] >= 0


def answers(rows: Tensor) -> Tensor:
    """List the tokens to be predicted, one row after another."""
    return rows[:, 1:][predicted(rows)]


def by_row(values: Tensor, rows: Tensor) -> tuple[Tensor, ...]:
    """Part a value for each of `answers` by row."""
    return tuple(values.split(predicted(rows).sum(1).tolist()))


def parts(marked: Tensor) -> tuple[list[int], list[int]]:
    """Take one row apart again.

    >>> parts(torch.tensor([-2, -9, 5, -1]))
    ([0, 7], [5])
    """
    return (-2 - marked[marked < PADDING]).tolist(), marked[marked >= 0].tolist()
