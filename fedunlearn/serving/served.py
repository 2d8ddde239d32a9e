"""Which kind of model each strategy serves."""

from typing import Any, Protocol, cast

from torch import Tensor, nn

from fedunlearn.errors import Refused
from fedunlearn.methods import table
from fedunlearn.serving.averaged import Averaged
from fedunlearn.storage.folder import RunFolder


class Served(Protocol):
    """A served model. It is made inside one ledger transaction, and is then independent of the folder."""

    rounds: int
    tensors: dict[str, Tensor]
    """The state of `module()`, without building it. Empty while there is no model yet."""
    details: dict[str, Any]
    """The JSON that `status` shows for it."""

    def module(self) -> nn.Module:
        """Build the model, in evaluation mode. It maps a batch to logits."""


def served(folder: RunFolder) -> Served:
    with folder.database.transaction(write=False):
        own = table.STRATEGIES.get(folder.settings.strategy)
        return cast(Served, table.part(own[1])(folder)) if own else Averaged(folder)


def current(folder: RunFolder) -> Served:
    """Read the served model, for a caller that cannot do without one."""
    if not (model := served(folder)).tensors:
        raise Refused("this run has no model to serve yet. Train it first.")
    return model
