"""The served model of a run that averages over rounds: its latest checkpoint, behind any suppressions."""

from typing import Any, cast

from torch import Tensor, nn

from fedunlearn.core import whole_state
from fedunlearn.errors import Refused
from fedunlearn.methods import table
from fedunlearn.models.building import rebuild
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.rounds import RoundLog


class Averaged:
    def __init__(self, folder: RunFolder) -> None:
        log, self._config = RoundLog(folder), folder.config
        self.rounds, self._wrapped = log.rounds, folder.manifest.wrapped
        self._base: dict[str, Tensor] = {}
        if frozen := folder.store.get("frozen", 0):
            self._base = folder.store.read(frozen) | whole_state.unpack(log.checkpoint(self.rounds), log.layout)
        self._overlay = table.part(table.OVERLAY)(folder, self.rounds)
        self.details: dict[str, Any] = self._overlay.details
        added: dict[str, Tensor] = self._overlay.tensors
        self.tensors = {f"base.{name}": t for name, t in self._base.items()} | added if added else self._base

    def base(self) -> nn.Module:
        if self._wrapped:
            raise Refused("a wrapped app keeps its model to itself. Export .safetensors, and load them there.")
        return rebuild(self._config, self._base)

    def module(self) -> nn.Module:
        return cast(nn.Module, self._overlay.on(self.base())) if self._overlay.tensors else self.base()
