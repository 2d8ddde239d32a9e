"""One pass over the log without the deleted data: by exact replay, or by correction."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from fedunlearn.core.trajectory import TrainState
from fedunlearn.errors import Refused
from fedunlearn.methods.lmcleaner.propagation import Step, propagate
from fedunlearn.online.derivatives import Derivatives, Skip
from fedunlearn.online.doubts import EDITED, OVERFLOWS, REACH
from fedunlearn.online.fidelity import ROUNDING
from fedunlearn.online.log import Entry, Snapshot, StepLog, pack
from fedunlearn.online.removal import Removal
from fedunlearn.online.response import LinearResponse, within_horizon
from fedunlearn.online.rule import OptimizerRule
from fedunlearn.online.settings import CorrectionSettings
from fedunlearn.online.training import Training

_GRADIENTS_A_PRODUCT = 3


@dataclass(frozen=True)
class SweepMethod:
    replay: bool
    begin: int
    """The first step that is rerun. Logged gradients lead to it from the snapshot before."""
    buffers: bool
    """Whether running statistics are redone."""
    checked: int | None
    """The step from which every logged gradient is checked, unless that is impossible or would swamp the cost."""


def choose_method(training: Training, log: StepLog, removal: Removal, settings: CorrectionSettings) -> SweepMethod:
    first = removal.steps[0]
    entries = log.since(origin := log.origin(first))
    # Statistics are saved only in snapshots, and a rounded gradient does not lead back to the same weights.
    rounded = any(entry.storage != "full" for entry in entries[: first - origin])
    begin = origin if training.ranks.any(rounded) or training.buffer_names else first
    needed = [batch for step, batch in log.uses() if step >= begin and not removal.drops(batch)]
    all_kept = not training.ranks.any(any(batch.data is None for batch in needed))
    if settings.method == "replay" and not all_kept:
        raise Refused(f'Replay needs every batch since step {begin}, but some were not kept. Use method="correct".')
    later = range(first + 1, log.step)
    products = sum(within_horizon(step, removal.steps, settings.horizon) for step in later)
    cheaper = len(later) <= _GRADIENTS_A_PRODUCT * products
    buffers = all_kept and bool(training.buffer_names)
    if settings.method == "replay" or (settings.method == "auto" and all_kept and cheaper):
        return SweepMethod(True, begin, buffers, begin)
    # A correction overwrites the gradients, so this is the last chance to check them for a later replay.
    return SweepMethod(False, origin if buffers else first, buffers, begin if all_kept and cheaper else None)


class StepSweep:
    """Makes the rewritten entries and snapshots, and leaves the model and the log as they are."""

    def __init__(
        self, derivatives: Derivatives, log: StepLog, removal: Removal, method: SweepMethod, response: LinearResponse
    ) -> None:
        self._training = training = derivatives.training
        self._derivatives, self._log = derivatives, log
        self._removal, self._method, self._response = removal, method, response
        self._rule = OptimizerRule(training)
        self.entries: list[Entry] = []
        self.snapshots: dict[int, Snapshot] = {}
        self.gradient_calls = 0
        self.overflows: set[Skip] = set()
        self.doubts: dict[str, int] = {}

        origin = log.origin(method.begin)
        base = log.snapshots[origin].to(training.device)
        self._buffers = {name: buffer.clone() for name, buffer in base.buffers.items() if method.buffers}
        self._trajectory = self._rule.trajectory(base.state, log.since(origin))
        for _ in range(origin, method.begin + 1):
            self._logged = next(self._trajectory)

    def run(self, now: Snapshot) -> Snapshot:
        """Work out what `now`, the state after the last step, would be without the deleted data."""
        method, log, state = self._method, self._log, self._logged
        entries = [self._removal.kept(entry) for entry in log.since(method.begin)]
        for entry, (gradient, after) in zip(entries, propagate(state, map(self._step, entries)), strict=True):
            if not method.replay:
                self._logged = next(self._trajectory)
            self._follow(entry, state.weights)
            self.entries.append(self._rewrite(entry, gradient))
            state = after
            if (old := log.snapshots.get(entry.step + 1)) is not None:
                self.snapshots[entry.step + 1] = self._move(old, state).to(old.weights.device)
        self._follow(self._removal.kept(log.tail), state.weights)
        return self._move(now, state)

    def _follow(self, entry: Entry, weights: Tensor) -> None:
        """Redo what the entry's forward passes did besides giving a gradient."""
        if self._method.replay:
            self.overflows |= self._derivatives.overflows(entry, weights)
        if self._method.buffers and (entry.gradient is None or not self._method.replay):
            self._derivatives.advance(entry, weights, self._buffers)

    def _gradient(self, entry: Entry, weights: Tensor) -> Tensor:
        self.gradient_calls += 1
        ranks, reached = self._training.ranks, set[int]()
        gradient = self._derivatives.gradient(entry, weights, self._buffers if self._method.replay else {}, reached)
        if ranks.union(reached) != set(range(len(self._training.names))).difference(entry.unused):
            self.doubts.setdefault(REACH, entry.step)
        if ranks.any(entry.edited) and ranks.norm(gradient) > self._largest_logged:
            self.doubts.setdefault(EDITED, entry.step)
        if ranks.any(any(batch.scale != 1 for batch in entry.batches) and not gradient.isfinite().all()):
            self.doubts.setdefault(OVERFLOWS, entry.step)
            unscaled = replace(entry, batches=tuple(replace(batch, scale=1.0) for batch in entry.batches))
            return self._derivatives.gradient(unscaled, weights, {})
        return gradient

    @cached_property
    def _largest_logged(self) -> float:
        """The largest logged gradient's norm. No clipping limit can be below it, or it would have been cut to that."""
        like = self._logged.weights
        sizes = [self._training.ranks.norm(e.unpacked(like)) for e in self._log.entries if not e.estimated]
        return max(filter(math.isfinite, sizes), default=0.0) * (1 + ROUNDING)

    def _is_recomputed(self, entry: Entry) -> bool:
        """Say whether a step is run for real. One that loses rows always is, as that needs the rest of its batch."""
        return self._method.replay or entry.step in self._removal.altered

    def _step(self, entry: Entry) -> Step:
        rule, theta = partial(self._rule, entry), self._logged.weights
        zero = theta.new_zeros(())
        if entry.gradient is None:
            return Step(zero, zero, torch.zeros_like, rule)
        if self._is_recomputed(entry):
            # Measured from the origin, the drift is the weights themselves, to the last bit.
            return Step(zero, zero, partial(self._gradient, entry), rule)
        return Step(theta, entry.unpacked(theta), partial(self._response, entry, theta), rule)

    def _rewrite(self, entry: Entry, gradient: Tensor) -> Entry:
        recomputed = self._is_recomputed(entry)
        if entry.gradient is None or (not recomputed and entry.step < self._removal.steps[0]):
            return entry
        packed = pack(gradient, entry.storage, entry.gradient.values.device)
        return replace(entry, gradient=packed, estimated=not recomputed)

    def _move(self, old: Snapshot, state: TrainState) -> Snapshot:
        """Move a snapshot to where the sweep has led.

        Rounding in the log leads both trajectories astray alike, so a correction is their difference.
        """
        weights = state.weights
        if not self._method.replay:
            weights = weights + (old.weights.to(weights) - self._logged.weights)
        buffers = {name: buffer.clone() for name, buffer in self._buffers.items()}
        return Snapshot(weights, state.optimizer, {**old.buffers, **buffers})
