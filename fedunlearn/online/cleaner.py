"""The class that a training loop talks to."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self, Unpack, get_args

import torch
from torch import Tensor, nn

from fedunlearn.core.tensors import flatten
from fedunlearn.errors import Refused
from fedunlearn.online import checkpoint
from fedunlearn.online.audit import Audit
from fedunlearn.online.batches import Fate, Id, Ids, as_id, as_ids, drop_rows
from fedunlearn.online.correction import Correction
from fedunlearn.online.derivatives import Derivatives, Loss
from fedunlearn.online.eraser import Eraser
from fedunlearn.online.exits import ExitGuard
from fedunlearn.online.fidelity import check_gradient
from fedunlearn.online.log import Entry, StepLog, Storage
from fedunlearn.online.ranks import Sharded
from fedunlearn.online.recorder import Recorder
from fedunlearn.online.requests import DeleteRequest, When, warn
from fedunlearn.online.settings import CorrectionOptions, CorrectionSettings, check_choice, check_count
from fedunlearn.online.training import Training


@dataclass(frozen=True)
class Hooks:
    """Lists to append callbacks to. The first two get the step's number, and the last gets the request."""

    before_step: list[Callable[[int], object]] = field(default_factory=list)
    after_step: list[Callable[[int], object]] = field(default_factory=list)
    on_delete_request: list[Callable[[DeleteRequest], object]] = field(default_factory=list)


class LMCleaner:
    """Log a training loop, so that recent batches or samples can be deleted from the model while it trains.

    `loss(model, batch)` is the loop's loss, and the last `window` steps can be deleted. The log holds a
    gradient for each, in `storage` on `device`, and a snapshot every `snapshot_every`. `stand_ins` give
    curvature where a step's own batches were not kept. Under FSDP, `unsharded` is a second, plain model, on
    the meta device if need be. Only `request_delete` may be called from other threads. `close()`, or leaving
    a `with` block, serves the requests that still wait.

    >>> model = nn.Linear(2, 1)
    >>> optimizer = torch.optim.AdamW(model.parameters())
    >>> loss = lambda model, batch: model(batch).square().mean()
    >>> cleaner = LMCleaner(model, optimizer, loss, window=100)
    >>> for batch in torch.randn(10, 4, 2):
    ...     _ = cleaner.register_step(batch)
    ...     optimizer.zero_grad()
    ...     loss(model, batch).backward()
    ...     optimizer.step()
    >>> _ = cleaner.request_delete(batches=[3])
    >>> cleaner.apply_unlearn().guarantee
    'exact'
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss: Loss,
        *,
        window: int,
        snapshot_every: int = 50,
        storage: Storage = "full",
        device: torch.device | str | None = None,
        stand_ins: Sequence[Any] = (),
        unsharded: nn.Module | None = None,
        check: bool = True,
        **options: Unpack[CorrectionOptions],
    ) -> None:
        check_count("window", window, 1)
        check_count("snapshot_every", snapshot_every, 1)
        check_choice("storage", storage, get_args(Storage))
        settings = CorrectionSettings().changed(options)
        self._training = training = Training(model, optimizer)
        if isinstance(training.ranks, Sharded) and unsharded is None:
            raise Refused(
                "Curvature cannot be taken through a sharded model. Build a second one under "
                '`with torch.device("meta"):`, leave it unsharded, and pass it as `unsharded`.'
            )
        self._derivatives = Derivatives(training, training.module if unsharded is None else unsharded, loss, stand_ins)
        self._recorder = Recorder(self._derivatives, storage, torch.device(device or training.device))
        self._eraser = Eraser(self._derivatives, StepLog(window, snapshot_every), settings, check=check)
        self._exit_guard = ExitGuard(self, self._eraser.queue)
        self._registered = 0
        self._unchecked = check
        self._entry: Entry | None = None
        self.hooks = Hooks()
        self._handles = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
            *self._recorder.watch(),
        ]

    @property
    def step(self) -> int:
        """The number of optimiser steps logged, which is also the number of the next one."""
        return self._eraser.log.step

    @property
    def nbytes(self) -> int:
        """The size of this rank's logged gradients and snapshots."""
        return self._eraser.log.nbytes

    @property
    def audits(self) -> tuple[Audit, ...]:
        return tuple(self._eraser.audits)

    @property
    def deleted_batches(self) -> frozenset[Id]:
        return self._eraser.deleted_batches

    @property
    def deleted_samples(self) -> frozenset[Id]:
        return self._eraser.deleted_samples

    def register_step(
        self,
        batch: Any,
        *,
        batch_id: Id | None = None,
        sample_ids: Ids = (),
        weight: float | None = None,
        full_precision: bool = False,
    ) -> Id:
        """Log a batch, just before its forward pass, and return its id, which by default is a count from 0.

        `weight` is what the loop multiplies this loss by: by default, 1 over the step's batch count.
        A `batch` of None keeps its data out of the log. An open correction is committed first.
        """
        eraser = self._eraser
        if not self._handles:
            raise Refused("This LMCleaner was closed, so it would not log the step. Make a new one.")
        if eraser.uncommitted is not None:
            eraser.commit()
        name, samples = self._registered if batch_id is None else as_id(batch_id), as_ids(sample_ids)
        if name in eraser.deleted_batches or not eraser.deleted_samples.isdisjoint(samples):
            raise Refused(
                f"Batch {name!r} holds data that was deleted, and training on it would bring it back. Skip the "
                "ids in `deleted_batches`, and filter rows with `drop_deleted`."
            )
        if batch is None and not self._derivatives.stand_ins and eraser.settings.horizon:
            raise Refused("A batch that is not kept leaves no curvature. Give the LMCleaner some `stand_ins`.")
        self._recorder.add(eraser.log, batch, name, samples, weight, full_precision)
        self._registered += 1
        self._exit_guard.note_training_thread()
        return name

    def drop_deleted(self, batch: Any, sample_ids: Ids) -> tuple[Any, tuple[Id, ...]]:
        """Return the batch and its ids without the deleted rows. Skip it if no ids are left."""
        if self._eraser.uncommitted is not None:
            self._eraser.commit()
        return drop_rows(batch, as_ids(sample_ids), self.deleted_samples)

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clip the trained parameters' gradient as PyTorch's function of this name does, and log it beforehand."""
        return self._recorder.clip(max_norm)

    def discard_step(self) -> None:
        """Say that the loop gives up the registered batches, and would whatever the weights were."""
        if self._recorder.pending:
            self._skip("lost" if self._training.overflowed() else "discarded")

    def request_delete(
        self,
        *,
        batches: Ids = (),
        samples: Ids = (),
        whole_batches: bool = False,
        when: When = "now",
        epsilon: float | None = None,
        delta: float = 1e-5,
    ) -> Future[Audit]:
        """Queue a request, from any thread. The future gets its audit record once that is committed.

        `"now"` is served at the end of the next `optimizer.step()`. `"later"` waits to share a pass, but
        never until its steps leave the window. `whole_batches` deletes all of each batch that held `samples`.
        """
        request = DeleteRequest(as_ids(batches), as_ids(samples), whole_batches, when, epsilon, delta)
        with self._eraser.lock:
            self._eraser.screen(request, [item.batch for item in self._recorder.pending])
            future = self._accept(request)
        for hook in self.hooks.on_delete_request:
            hook(request)
        return future

    def apply_unlearn(self, **options: Unpack[CorrectionOptions]) -> Audit | None:
        """Serve every waiting request in one pass, and commit. None if there was nothing to do."""
        if (correction := self.compute_correction(**options)) is None:
            return None
        self.apply_correction(correction)
        return self.commit()

    def compute_correction(self, **options: Unpack[CorrectionOptions]) -> Correction | None:
        """Work out what serving the waiting requests would do. Nothing changes, and they keep waiting."""
        self._check_idle()
        settings, admitted = self._eraser.settings.changed(options), self._eraser.admit(_raise)
        return self._eraser.compute(admitted, settings) if admitted.requests else None

    def apply_correction(self, correction: Correction) -> None:
        """Change the model and the optimiser. Until the commit, the old state and the old log are kept."""
        self._check_idle()
        self._eraser.apply(correction)

    def commit(self) -> Audit:
        """Replace the log by the rewritten one, which no longer holds the deleted data or its gradients."""
        return self._eraser.commit()

    def rollback(self) -> None:
        """Undo `apply_correction`, bit for bit. Its requests wait again, unless they are cancelled."""
        self._eraser.rollback()

    def compare(self, state_dict: Mapping[str, Tensor]) -> tuple[float, float]:
        """Measure the distance of the trained weights from a checkpoint's, before and after the open correction."""
        uncommitted, training = self._eraser.require_uncommitted(), self._training
        for name, parameter in zip(training.names, training.parameters, strict=True):
            if name not in state_dict or state_dict[name].shape != parameter.shape:
                raise Refused(f"The checkpoint has no {name} of shape {tuple(parameter.shape)}.")
        ranks = training.ranks
        other = ranks.part(flatten(ranks.full(state_dict[name]) for name in training.names).to(training.device))
        return ranks.norm(uncommitted.before.weights - other), ranks.norm(training.weights() - other)

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's log, waiting requests and audit records. Save it with the model and the optimiser."""
        self._check_idle()
        eraser = self._eraser
        requests = [queued.request for queued in eraser.queue.waiting()]
        return checkpoint.encode(self._training, eraser.log, eraser.audits, requests, self._registered)

    def load_state_dict(self, state: Mapping[str, Any]) -> list[Future[Audit]]:
        """Load a saved state, and return new futures for the requests that were waiting when it was saved."""
        if not self._handles:
            raise Refused("This LMCleaner was closed, so it would never serve the state's requests. Make a new one.")
        self._check_idle()
        log, audits = checkpoint.decode(state, self._training, self._eraser.log)
        requests, registered = [DeleteRequest(**request) for request in state["requests"]], state["registered"]
        if lost := [audit for audit in self.audits if audit not in audits]:
            raise Refused(
                f"That state is from before the deletion at step {lost[0].applied_at}, and would bring the "
                "data back. Load it into a new LMCleaner, and request the deletion again."
            )
        self._eraser.restore(log, audits)
        self._registered = registered
        return [self._accept(request) for request in requests]

    def close(self) -> None:
        """Serve every waiting request, and stop following the optimiser. All ranks must call it."""
        self._close(serve=self._training.ranks.connected())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
            return
        # The other ranks may be anywhere, and would not join in. A second error has gone to the futures.
        with suppress(Exception):
            self._close(serve=self._training.ranks.size == 1)

    def _close(self, *, serve: bool) -> None:
        eraser, unfinished = self._eraser, bool(self._recorder.pending)
        if not self._handles:
            return
        eraser.queue.close()
        while self._handles:
            self._handles.pop().remove()
        try:
            if eraser.uncommitted is not None:
                eraser.commit()
            if serve:
                if unfinished:
                    self._skip(self._recorder.abandoned_fate() or "discarded")
                if eraser.serve(everything=True) and unfinished:
                    self._training.optimizer.zero_grad()  # one more step on it would bring the data back
        finally:
            eraser.queue.abandon("The LMCleaner was closed by an error or without the other ranks", warn)

    def _accept(self, request: DeleteRequest) -> Future[Audit]:
        self._exit_guard.arm()
        return self._eraser.queue.put(request)

    def _skip(self, fate: Fate) -> None:
        with self._eraser.lock:
            self._eraser.skip(self._recorder.abandon(self._eraser.log, fate))

    def _check_idle(self) -> None:
        if self._recorder.pending:
            if (fate := self._recorder.abandoned_fate()) is None:
                raise Refused("A step is under way. Finish it with `optimizer.step()`, or call `discard_step()`.")
            self._skip(fate)
        if self._eraser.uncommitted is not None:
            raise Refused("A correction is applied but not final. Call `commit()` or `rollback()` first.")

    def _before_step(self, _: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if any(map(callable, (*args[1:], *kwargs.values()))):
            raise Refused("LMCleaner cannot log a closure's gradient. Call `backward()`, then `optimizer.step()`.")
        log, self._entry = self._eraser.log, None
        self._recorder.detect_scaler(log)
        if self._training.is_idle_step():
            self._skip("lost")
            return
        for hook in self.hooks.before_step:
            hook(log.step)
        self._entry = self._recorder.entry(log)
        if self._unchecked:  # a loop that cannot be rerun should fail now, not at its first request
            with self._derivatives.session():
                check_gradient(self._derivatives, log, self._entry)
            self._training.has_plateau_scheduler()  # the scheduler may be gone by the time of a request
            self._unchecked = False

    def _after_step(self, *_: Any) -> None:
        eraser, entry, self._entry = self._eraser, self._entry, None
        if entry is not None:
            with eraser.lock:
                eraser.log.append(entry)
                self._recorder.reset()
        if self._training.ranks.any(eraser.queue.is_due(eraser.log.step)) and eraser.uncommitted is None:
            eraser.serve()
        if entry is not None:
            for hook in self.hooks.after_step:
                hook(entry.step)


def _raise(error: Refused) -> NoReturn:
    raise error
