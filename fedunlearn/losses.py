"""The loss that a run trains with."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from fedunlearn import plugins
from fedunlearn.ledger.manifest import Brief

Loss = Callable[[Tensor, Tensor], Tensor]
"""From a batch's logits and class positions to its mean loss."""


def loss_function(brief: Brief) -> Loss:
    name = brief.settings.local.loss
    loss: Loss = plugins.load_once(name, brief.home) if name else F.cross_entropy
    return loss
