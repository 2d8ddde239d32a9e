"""The sum of a round's updates, in which neither the order nor the grouping of the clients leaves a trace."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

OFFSET = 2.0**-12
"""Added to a float32, it leaves a multiple of 2⁻³⁶. Float64 adds those without rounding, up to a sum of 2¹⁷.

A larger sum is exact too, for weights of ordinary size: their updates are multiples of the weight's own last bit.
"""
CPU_BLOCK, GPU_BLOCK = 2**17, 2**24
"""Values that are worked on at once: few enough for a processor's cache, or enough to be worth a kernel's launch."""


class UpdateSum:
    """Adds up updates, each times its client's rows. Workers may each add some, and merge their sums.

    >>> total = UpdateSum(size=1, device=torch.device("cpu"))
    >>> total.add(torch.tensor([[4.0], [8.0]]), rows=[3, 1])
    >>> mean(total.values, total.rows)
    tensor([5.])
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self.values, self.rows = torch.zeros(size, dtype=torch.float64, device=device), 0

    def add(self, updates: Tensor, rows: Sequence[int]) -> None:
        weights = self.values.new_tensor(rows)
        for clients, part in blocks(len(updates), updates.shape[1], 1, updates.device):
            self.values[part].addmv_((updates[clients, part] + OFFSET).double().T, weights[clients])
        self.rows += sum(rows)

    def merge(self, values: Tensor, rows: int) -> None:
        self.values += values.to(self.values.device)
        self.rows += rows


def mean(values: Tensor, rows: int) -> Tensor:
    """Turn the values of an `UpdateSum` into the mean update."""
    return (values - OFFSET * rows).div_(rows).float()


def blocks(clients: int, rows: int, columns: int, device: torch.device) -> Iterator[tuple[slice, slice]]:
    """Cut clients' matrices into blocks, each of several whole matrices or of some rows of one."""
    size = CPU_BLOCK if device.type == "cpu" else GPU_BLOCK
    across, down = max(1, size // max(1, rows * columns)), max(1, size // columns)
    for client, row in itertools.product(range(0, clients, across), range(0, rows, down)):
        yield slice(client, client + across), slice(row, row + down)
