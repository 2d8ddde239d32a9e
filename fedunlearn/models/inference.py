"""Running a model over rows."""

import torch
from torch import Tensor, nn

from fedunlearn.data.rows import Rows

BATCH = 256


@torch.no_grad()
def logits(model: nn.Module, x: Tensor) -> Tensor:
    device = next(model.parameters()).device
    return torch.cat([model.eval()(batch.to(device)).float().cpu() for batch in x.split(BATCH)])


def correct(model: nn.Module, rows: Rows) -> int:
    return int((logits(model, rows.x).argmax(1) == rows.y).sum()) if rows else 0
