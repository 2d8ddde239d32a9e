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
from fedunlearn.online.log import Entry, Snapshot, StepLog
from fedunlearn.online.removal import Removal
from fedunlearn.online.response import LinearResponse, within_horizon
from fedunlearn.online.rule import OptimizerRule, logged_gradient
from fedunlearn.online.settings import CorrectionSettings
from fedunlearn.online.storage import pack
from fedunlearn.online.training import Training

_GRADIENTS_A_PRODUCT = 3


@dataclass(frozen=True)
class Route:
    replay: bool
    begin: int
    """The first step that is rerun. Logged gradients lead to it from the snapshot before."""
    buffers: bool
    """Whether running statistics are redone."""
    checked: int | None
    """The step from which every logged gradient is checked, unless that is impossible or would swamp the cost."""


def choose_route(training: Training, log: StepLog, removal: Removal, settings: CorrectionSettings) -> Route:
    first = removal.steps[0]
    entries = log.since(origin := log.origin(first))
    # Statistics are saved only in snapshots, and a rounded gradient does not lead back to the same weights.
    rounded = any(entry.storage != "full" for entry in entries[: first - origin])
    begin = origin if training.ranks.any(rounded) or training.buffer_names else first
    needed = [batch for step, batch in log.uses() if step >= begin and not removal.drops(batch)]
    at_hand = not training.ranks.any(any(batch.data is None for batch in needed))
    if settings.method == "replay" and not at_hand:
        raise Refused(f'Replay needs every batch since step {begin}, but some were not kept. Use method="correct".')
    later = range(first + 1, log.step)
    products = sum(within_horizon(step, removal.steps, settings.horizon) for step in later)
    cheaper = len(later) <= _GRADIENTS_A_PRODUCT * products
    buffers = at_hand and bool(training.buffer_names)
    if settings.method == "replay" or (settings.method == "auto" and at_hand and cheaper):
        return Route(True, begin, buffers, begin)
    # A correction overwrites the gradients, so this is the last chance to check them for a later replay.
    return Route(False, origin if buffers else first, buffers, begin if at_hand and cheaper else None)


class StepSweep:
    """Leaves the model and the log as they are, and makes the rewritten entries and snapshots."""

    def __init__(
        self,
        training: Training,
        derivatives: Derivatives,
        log: StepLog,
        removal: Removal,
        route: Route,
        response: LinearResponse,
    ) -> None:
        self._training, self._derivatives, self._log = training, derivatives, log
        self._removal, self._route, self._response = removal, route, response
        self._rule = OptimizerRule(training)
        self.entries: list[Entry] = []
        self.snapshots: dict[int, Snapshot] = {}
        self.gradient_calls = 0
        self.overflows: set[Skip] = set()
        self.doubts: dict[str, int] = {}

        origin = log.origin(route.begin)
        base = log.snapshots[origin].to(training.device)
        self._buffers = {name: buffer.clone() for name, buffer in base.buffers.items() if route.buffers}
        self._trajectory = self._rule.trajectory(base.point, log.since(origin))
        for _ in range(origin, route.begin + 1):
            self._logged = next(self._trajectory)

    def run(self, now: Snapshot) -> Snapshot:
        """What `now`, the state after the last step, would be without the deleted data."""
        route, log, point = self._route, self._log, self._logged
        entries = [self._removal.kept(entry) for entry in log.since(route.begin)]
        for entry, (gradient, after) in zip(entries, propagate(point, map(self._step, entries)), strict=True):
            if not route.replay:
                self._logged = next(self._trajectory)
            self._follow(entry, point.weights)
            self.entries.append(self._rewrite(entry, gradient))
            point = after
            if (old := log.snapshots.get(entry.step + 1)) is not None:
                self.snapshots[entry.step + 1] = self._move(old, point).to(old.point.weights.device)
        self._follow(self._removal.kept(log.tail), point.weights)
        return self._move(now, point)

    def _follow(self, entry: Entry, weights: Tensor) -> None:
        """Redo what the entry's forward passes did besides giving a gradient."""
        if self._route.replay:
            self.overflows |= self._derivatives.overflows(entry, weights)
        if self._route.buffers and (entry.gradient is None or not self._route.replay):
            self._derivatives.advance(entry, weights, self._buffers)

    def _gradient(self, entry: Entry, weights: Tensor) -> Tensor:
        self.gradient_calls += 1
        ranks, reached = self._training.ranks, set[int]()
        gradient = self._derivatives.gradient(entry, weights, self._buffers if self._route.replay else {}, reached)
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
        """No clipping limit can be below this, or the logged gradient would have been cut to it."""
        like = self._logged.weights
        sizes = [self._training.ranks.norm(logged_gradient(e, like)) for e in self._log.entries if not e.estimated]
        return max(filter(math.isfinite, sizes), default=0.0) * (1 + ROUNDING)

    def _is_recomputed(self, entry: Entry) -> bool:
        """Taking rows out of a gradient needs the rest of the batch, so that step is always run for real."""
        return self._route.replay or entry.step in self._removal.altered

    def _step(self, entry: Entry) -> Step:
        rule, theta = partial(self._rule, entry), self._logged.weights
        zero = theta.new_zeros(())
        if entry.gradient is None:
            return Step(zero, zero, torch.zeros_like, rule)
        if self._is_recomputed(entry):
            # Measured from the origin, the drift is the weights themselves, to the last bit.
            return Step(zero, zero, partial(self._gradient, entry), rule)
        return Step(theta, logged_gradient(entry, theta), partial(self._response, entry, theta), rule)

    def _rewrite(self, entry: Entry, gradient: Tensor) -> Entry:
        recomputed = self._is_recomputed(entry)
        if entry.gradient is None or (not recomputed and entry.step < self._removal.steps[0]):
            return entry
        packed = pack(gradient, entry.storage, entry.gradient.values.device)
        return replace(entry, gradient=packed, estimated=not recomputed)

    def _move(self, old: Snapshot, point: TrainState) -> Snapshot:
        """Rounding in the log leads both trajectories astray alike, so a correction is their difference."""
        weights = point.weights
        if not self._route.replay:
            weights = weights + (old.point.weights.to(weights) - self._logged.weights)
        buffers = {name: buffer.clone() for name, buffer in self._buffers.items()}
        return Snapshot(TrainState(weights, point.optimizer), {**old.buffers, **buffers})
