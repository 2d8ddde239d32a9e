"""Gather what one step of the user's loop does into an entry of the log."""

import inspect
import math
import weakref
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.utils.hooks import RemovableHandle, unserializable_hook

from fedunlearn.errors import Refused
from fedunlearn.online.attempts import FateResolver, Fates, Pending, abandoned
from fedunlearn.online.batches import Batch, Fate, Id, copy_data
from fedunlearn.online.derivatives import Derivatives
from fedunlearn.online.fidelity import gradient_mismatch
from fedunlearn.online.log import Entry, StepLog, Storage, pack
from fedunlearn.online.ranks import Sharded

_SCALERS_STEP = GradScaler.step.__code__


class Recorder:
    """Records the step under way. It only copies, and draws no random numbers, so training keeps every bit."""

    def __init__(self, derivatives: Derivatives, storage: Storage, device: torch.device) -> None:
        self._training = training = derivatives.training
        self._derivatives, self._storage, self._device = derivatives, storage, device
        self._scaler: GradScaler | None = None
        self._modes = training.modes()
        self._resolver = FateResolver(training.ranks)
        self.reset()

    def reset(self) -> None:
        self.pending: list[Pending] = []
        self._full_precision = False
        self._unclipped: tuple[Tensor, tuple[int, ...]] | None = None
        self._max_norm: float | None = None
        self._version: int | None = None
        """The count of writes to the first parameter's gradient that the log can account for."""

    def watch(self) -> list[RemovableHandle]:
        """Follow the backward passes. The model must not keep the log alive, so the hooks hold it weakly."""
        recorder = weakref.ref(self)

        def hook(_: Tensor) -> None:
            if (alive := recorder()) is not None and alive.pending and not alive.pending[-1].differentiated:
                alive._note_backward()

        def accumulated(parameter: Tensor) -> None:
            if (alive := recorder()) is not None and parameter.grad is not None:
                alive._version = parameter.grad._version + alive._training.ranks.gradient_writes

        parameters = self._training.parameters
        return [
            *(parameter.register_hook(unserializable_hook(hook)) for parameter in parameters),
            parameters[0].register_post_accumulate_grad_hook(accumulated),
        ]

    def _was_edited(self) -> bool:
        gradient = self._training.parameters[0].grad
        return gradient is not None and self._version is not None and gradient._version > self._version

    def _note_backward(self) -> None:
        *earlier, last = self.pending
        last.differentiated = True
        last.fresh_gradient = not (any(item.differentiated for item in earlier) and self._training.has_gradient())

    def add(
        self, log: StepLog, data: Any, name: Id, sample_ids: tuple[Id, ...], weight: float | None, full_precision: bool
    ) -> None:
        if weight is not None and not 0 < weight < math.inf:
            raise Refused(f"A batch's weight must be a finite number above 0, not {weight}.")
        training, data = self._training, copy_data(data, len(sample_ids))
        if not self.pending and not log.skipped and log.step % log.every == 0:
            log.snapshots[log.step] = training.read().to(self._device)
        if (modes := training.modes()) != self._modes:  # entries share one tuple while it is unchanged
            self._modes = modes
        scale = 1.0 if self._scaler is None else self._scaler.get_scale()
        batch = Batch(name, sample_ids, data, float(weight or 1), training.random(), self._modes, scale)
        self.pending.append(Pending(batch, weighted=weight is not None))
        self._full_precision |= full_precision
        self._unclipped = self._max_norm = None  # any clipping so far was for a step that was skipped

    def detect_scaler(self, log: StepLog) -> None:
        """Look for a `GradScaler` among the callers, since it shows itself only by calling the optimiser."""
        frame = inspect.currentframe()
        while self._scaler is None and frame is not None:
            if frame.f_code is _SCALERS_STEP:
                self._scaler = caller = frame.f_locals["self"]
                log.skipped = tuple(replace(batch, scale=caller.get_scale()) for batch in log.skipped)
                for item in self.pending:
                    item.batch = replace(item.batch, scale=caller.get_scale())
            frame = frame.f_back

    def clip(self, max_norm: float) -> Tensor:
        if self._unclipped is not None:
            raise Refused("The gradient was already clipped in this step. Clip once, after the last backward pass.")
        self._unclipped, self._max_norm = self._training.gradient(), float(max_norm)
        if self._version is not None:
            self._version += 1
        return torch.nn.utils.clip_grad_norm_(self._training.parameters, max_norm)

    def entry(self, log: StepLog) -> Entry:
        training = self._training
        if not self.pending:
            raise Refused(
                f"Step {log.step} has no batch, so its data could never be deleted. Call `register_step` before "
                "each forward pass, or `close()` to train without the cleaner."
            )
        gradient, unused = self._unclipped or training.gradient()
        storage: Storage = "full" if self._full_precision else self._storage
        packed, settings = pack(gradient, storage, self._device), training.settings()

        def entry(fates: Fates) -> Entry:
            batches, edited = _after_skipped(log, fates), self._was_edited()
            return Entry(log.step, batches, packed, storage, settings, unused, self._max_norm, edited=edited)

        def mismatch(batches: Fates) -> float | None:
            with self._derivatives.session():
                return gradient_mismatch(self._derivatives, entry(batches), {})

        return entry(self._resolver.resolve(self.pending, mismatch))

    def abandon(self, log: StepLog, fate: Fate) -> Fates:
        """Give up the step under way. The result is every batch that was skipped since the last step."""
        batches = _after_skipped(log, abandoned(self.pending, fate))
        self.reset()
        return batches

    def abandoned_fate(self) -> Fate | None:
        """Give the fate of the pending batches if no step can come of them, and None if one may be under way."""
        training, last = self._training, self.pending[-1]
        if isinstance(training.ranks, Sharded):  # the ranks see different shards, and might not agree
            return None
        if any(item.differentiated for item in self.pending) and training.has_gradient() and not training.overflowed():
            return None
        if last.differentiated:
            return "lost"
        alone = Entry(0, (replace(last.batch, fate="unused"),))
        with self._derivatives.session():
            return "unused" if self._derivatives.overflows(alone, training.weights()) else None


def _after_skipped(log: StepLog, batches: Fates) -> Fates:
    if not log.skipped:
        return batches
    offset = 1 + max(batch.attempt for batch in log.skipped)
    return (*log.skipped, *(replace(batch, attempt=batch.attempt + offset) for batch in batches))
