"""The served model of a run that averages over rounds: its latest checkpoint, behind any suppressions."""

from typing import Any

import torch
from torch import Tensor, nn

from fedunlearn.errors import Refused
from fedunlearn.fedup.filter import Filtered
from fedunlearn.fedup.stored import Suppressions
from fedunlearn.ledger.folder import RunFolder
from fedunlearn.ledger.rounds import RoundLog
from fedunlearn.models import state
from fedunlearn.models.building import rebuild


class Averaged:
    def __init__(self, folder: RunFolder) -> None:
        log, self._brief = RoundLog(folder), folder.brief
        self.rounds, self._wrapped = log.rounds, folder.manifest.wrapped
        self._base: dict[str, Tensor] = {}
        if frozen := folder.store.get("frozen", 0):
            self._base = folder.store.read(frozen) | state.unflatten(log.checkpoint(self.rounds).weights, log.layout)
        live = Suppressions(folder, self.rounds)
        self._split = live.filter.notes["split"] if live.filter else None
        self._overlay = folder.store.read(live.filter) if live.filter else {}
        if self._overlay or live.hidden:
            self._overlay["hidden"] = torch.tensor([c in live.hidden for c in range(len(self._brief.data.classes))])
        details = {
            "suppressions": {
                m.notes["request"]: "stale" if m.notes["request"] in live.stale else "live" for m in live.marks
            },
            "hidden_classes": [self._brief.data.classes[position] for position in live.hidden],
            "epsilon_spent": {record.key: record.notes["epsilon"] for record in folder.store.all("spend")},
        }
        self.details: dict[str, Any] = {name: value for name, value in details.items() if value}

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {f"base.{name}": t for name, t in self._base.items()} | self._overlay if self._overlay else self._base

    def base(self) -> nn.Module:
        if self._wrapped:
            raise Refused("a wrapped app keeps its model to itself. Export .safetensors, and load them there.")
        return rebuild(self._brief, self._base)

    def module(self) -> nn.Module:
        return Filtered(self.base(), self._overlay, self._split).eval() if self._overlay else self.base()
