"""Which kind of model each strategy serves."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor, nn

from fedunlearn.errors import Refused
from fedunlearn.ledger.folder import RunFolder
from fedunlearn.purge.served import ServedEnsemble
from fedunlearn.serving.averaged import Averaged


class Served(Protocol):
    """Made inside one ledger transaction, and then independent of the folder."""

    @property
    def rounds(self) -> int: ...

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The state of `module()`, without building it. Empty while there is no model yet."""

    @property
    def details(self) -> dict[str, Any]:
        """JSON for `status`."""

    def module(self) -> nn.Module:
        """In evaluation mode, mapping a batch to logits."""


# By strategy. Any other is a server rule, and those all serve the latest checkpoint.
KINDS: dict[str, Callable[[RunFolder], Served]] = {"purge": ServedEnsemble}


def served(folder: RunFolder) -> Served:
    with folder.database.transaction(write=False):
        return KINDS.get(folder.settings.strategy, Averaged)(folder)


def current(folder: RunFolder) -> Served:
    """The served model, for a caller that cannot do without one."""
    if not (model := served(folder)).tensors:
        raise Refused("this run has no model to serve yet. Train it first.")
    return model
