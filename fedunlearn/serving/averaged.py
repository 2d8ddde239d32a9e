"""The served model of a run that averages over rounds: its latest checkpoint."""

from typing import Any

from torch import Tensor, nn

from fedunlearn.ledger.folder import RunFolder
from fedunlearn.ledger.rounds import RoundLog
from fedunlearn.models import state
from fedunlearn.models.building import rebuild


class Averaged:
    def __init__(self, folder: RunFolder) -> None:
        log, self._brief = RoundLog(folder), folder.brief
        self.rounds = log.rounds
        self.details: dict[str, Any] = {}
        self.tensors: dict[str, Tensor] = {}
        if frozen := folder.store.get("frozen", 0):
            self.tensors = folder.store.read(frozen) | state.unflatten(log.checkpoint(self.rounds).weights, log.layout)

    def module(self) -> nn.Module:
        return rebuild(self._brief, self.tensors)
