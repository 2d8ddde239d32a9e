"""Gather what one step of the user's loop does into an entry of the log."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fedunlearn.errors import Refused
from fedunlearn.lmcleaner.steps.batches import Batch, Id, copy_data
from fedunlearn.lmcleaner.steps.log import Entry, Snapshot, StepLog
from fedunlearn.lmcleaner.steps.storage import Storage, pack
from fedunlearn.lmcleaner.steps.training import Training


class Recorder:
    """It only reads and copies, and draws no random numbers, so training keeps every bit."""

    def __init__(self, training: Training, storage: Storage, device: torch.device) -> None:
        self._training, self._storage, self._device = training, storage, device
        self._modes = training.modes()
        self.reset()

    def reset(self) -> None:
        self.batches: list[Batch] = []
        self.snapshot: Snapshot | None = None
        self._unweighted: set[int] = set()
        self._full_precision = False
        self._unclipped: tuple[Tensor, tuple[int, ...]] | None = None
        self._max_norm: float | None = None

    def add(
        self,
        log: StepLog,
        data: Any,
        batch_id: Id,
        sample_ids: tuple[Id, ...],
        weight: float | None,
        full_precision: bool,
    ) -> None:
        if weight is not None and not 0 < weight < math.inf:
            raise Refused(f"A batch's weight must be a finite number above 0, not {weight}.")
        training, data = self._training, copy_data(data, len(sample_ids))
        if not self.batches and log.step % log.every == 0:
            self.snapshot = training.read().to(self._device)
        if (modes := training.modes()) != self._modes:  # entries share one tuple while it is unchanged
            self._modes = modes
        if weight is None:
            self._unweighted.add(len(self.batches))
        self.batches.append(Batch(batch_id, sample_ids, data, float(weight or 1), training.random(), self._modes))
        self._full_precision |= full_precision

    def clip(self, max_norm: float) -> Tensor:
        if self._unclipped is not None:
            raise Refused("The gradient was already clipped in this step. Clip once, after the last backward pass.")
        self._unclipped, self._max_norm = self._training.gradient(), float(max_norm)
        return torch.nn.utils.clip_grad_norm_(self._training.parameters, max_norm)

    def entry(self, step: int) -> Entry:
        batches = self.batches
        if not batches:
            raise Refused(
                f"Step {step} has no batch, so its data could never be deleted. Call `register_step` before "
                "each forward pass, or `close()` to train without the cleaner."
            )
        if len(batches) > 1:
            share = 1 / len(batches)
            batches = [replace(b, weight=share) if i in self._unweighted else b for i, b in enumerate(batches)]
        gradient, unused = self._unclipped or self._training.gradient()
        storage: Storage = "full" if self._full_precision else self._storage
        packed = pack(gradient, storage, self._device)
        return Entry(step, tuple(batches), packed, storage, self._training.settings(), unused, self._max_norm)
