"""Which kind of model each strategy serves."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor, nn

from fedunlearn.ledger.folder import RunFolder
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


KINDS: dict[str, Callable[[RunFolder], Served]] = {"fedavg": Averaged}


def served(folder: RunFolder) -> Served:
    with folder.database.transaction(write=False):
        return KINDS[folder.settings.strategy](folder)
