"""Check that the log and the loss function describe the training that really took place."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedunlearn.core.tensors import flatten
from fedunlearn.core.trajectory import TrainState
from fedunlearn.errors import Refused
from fedunlearn.online import doubts
from fedunlearn.online.derivatives import Derivatives, Skip
from fedunlearn.online.log import Entry, Snapshot, StepLog
from fedunlearn.online.ranks import Ranks
from fedunlearn.online.rule import OptimizerRule, logged_gradient
from fedunlearn.online.storage import pack
from fedunlearn.online.training import Training

ROUNDING = 1e-5
"""A relative mismatch that summing in another order can explain."""
FAITHFUL = 1e-3
"""One that an accelerator's kernels, which are not deterministic, or rounded storage can explain."""
USABLE = 0.05


@dataclass
class Findings:
    mismatch: float | None = None
    """The worst of the steps that were checked."""
    doubts: dict[str, int] = field(default_factory=dict)
    overflows: set[Skip] = field(default_factory=set)


def gradient_mismatch(
    training: Training, derivatives: Derivatives, entry: Entry, buffers: Mapping[str, Tensor]
) -> float | None:
    """The relative distance between the gradient of the step under way and the one that the loss function gives."""
    if not _is_kept(training.ranks, entry):
        return None
    return _mismatch(training.ranks, entry, derivatives.gradient(entry, training.weights(), buffers))


def check_gradient(training: Training, derivatives: Derivatives, log: StepLog, entry: Entry) -> None:
    buffers = _copies(log.snapshots[log.origin(entry.step)], training.device)
    _refuse_unusable(gradient_mismatch(training, derivatives, entry, buffers) or 0.0, entry.step)


def check_log(training: Training, derivatives: Derivatives, log: StepLog, first: int, checked: int | None) -> Findings:
    """Rerun the steps that a deletion at `first` depends on, with nothing deleted, and compare with what happened.

    Every gradient from step `checked` on is computed again. Where that is None, only the largest is.
    """
    return _Rerun(training, derivatives, log, checked).run(log.origin(first))


class _Rerun:
    """It goes from snapshot to snapshot, so that rounding cannot build up."""

    def __init__(self, training: Training, derivatives: Derivatives, log: StepLog, checked: int | None) -> None:
        self._training, self._derivatives, self._log, self._checked = training, derivatives, log, checked
        self._ranks, self._rule = training.ranks, OptimizerRule(training)
        self._tolerance = ROUNDING if training.device.type == "cpu" else FAITHFUL
        self._found, self._mismatches = Findings(), dict[int, float]()

    def run(self, origin: int) -> Findings:
        log, found, entries = self._log, self._found, self._log.since(origin)
        if self._checked is None:
            found.doubts[doubts.UNCHECKED] = origin
        largest = self._largest(entries)
        self._start_from(log.snapshots[origin])
        for entry in entries:
            self._take(entry, entry.step == largest or (self._checked is not None and entry.step >= self._checked))
            if (saved := log.snapshots.get(entry.step + 1)) is not None:
                self._compare(saved.to(self._training.device), entry.step + 1)
                self._start_from(saved)
        self._take(log.tail, self._checked is not None)
        self._compare(self._training.read(), log.step)
        if self._mismatches:
            step, found.mismatch = max(self._mismatches.items(), key=lambda item: item[1])
            _refuse_unusable(found.mismatch, step)
        return found

    def _largest(self, entries: list[Entry]) -> int | None:
        """If the loop clipped any gradient behind the log's back, it clipped the largest."""
        rounded, like = self._ranks.any(any(entry.storage != "full" for entry in entries)), self._training.weights()
        sizes = {
            entry.step: self._ranks.norm(logged_gradient(entry, like))
            for entry in entries
            if entry.gradient is not None and not entry.estimated and (not rounded or entry.step in self._log.snapshots)
        }
        return max((step for step in sizes if math.isfinite(sizes[step])), key=sizes.__getitem__, default=None)

    def _start_from(self, snapshot: Snapshot) -> None:
        self._start = self._point = snapshot.to(self._training.device).point
        self._buffers = _copies(snapshot, self._training.device)
        self._on_track = True
        """Whether `_point` is still where training was. A rounded gradient leads away from there."""
        self._recomputed = False
        """Whether `_point` rests on gradients from `loss`, and not only on logged ones."""

    def _take(self, entry: Entry, check: bool) -> None:
        found, theta = self._found, self._point.weights
        gradient, kept = logged_gradient(entry, theta), _is_kept(self._ranks, entry)
        rounded = self._ranks.any(entry.storage != "full") and entry.gradient is not None
        if check and not (kept and self._on_track):
            found.doubts.setdefault(doubts.UNCHECKED, entry.step)
        elif check:
            found.overflows |= self._derivatives.overflows(entry, theta)
        if check and kept and self._on_track and entry.gradient is not None and not entry.estimated:
            again = self._derivatives.gradient(entry, theta, self._buffers)
            self._mismatches[entry.step] = mismatch = _mismatch(self._ranks, entry, again)
            if mismatch > (FAITHFUL if rounded else self._tolerance):
                found.doubts.setdefault(doubts.GRADIENT, entry.step)
            if rounded:
                gradient, self._recomputed = again, True
        else:
            self._on_track &= not rounded
            if self._checked is not None and kept and self._training.buffer_names:
                self._derivatives.advance(entry, theta, self._buffers)
        if self._on_track:
            self._point = self._rule(entry, self._point, gradient)

    def _compare(self, real: Snapshot, step: int) -> None:
        if not self._on_track:
            self._found.doubts.setdefault(doubts.UNCHECKED, self._log.origin(step - 1))
            return
        ranks, weights = self._ranks, real.point.weights
        distance = _distance(ranks, self._point.weights, weights)
        slack, moved = torch.finfo(weights.dtype).eps * ranks.norm(weights), ranks.norm(self._start.weights - weights)
        # Adam can blow up the last bits in which a recomputed gradient differs, which is no fault of the loop.
        explained = self._recomputed and any(self._mismatches.values())
        if not explained and (distance == math.inf or distance > FAITHFUL * moved + slack):
            raise Refused(
                f"The weights were changed outside `optimizer.step()` before step {step}, so the log does not "
                "lead to them. Load the model, the optimiser and the cleaner from the same checkpoint."
            )
        # DDP hands rank 0's buffers to the other ranks at each forward pass.
        same_buffers = self._checked is None or ranks.gather(_are_close(self._buffers, real.buffers))[0]
        for cause, applies in (
            (doubts.WEIGHTS, distance > self._tolerance * moved + slack),
            (doubts.STATE, _state_mismatch(ranks, self._point, real.point) > FAITHFUL),
            (doubts.BUFFERS, not same_buffers),
        ):
            if applies:
                self._found.doubts.setdefault(cause, step)


def _refuse_unusable(mismatch: float, step: int) -> None:
    if mismatch > USABLE:
        raise Refused(
            f"`loss(model, batch)` does not give the gradient that the optimiser got at step {step}: "
            f"they differ by {min(mismatch, 2):.0%}. Call `register_step` just before each forward pass, with the "
            "`weight` that the loop multiplies that loss by, and clip with the cleaner's `clip_grad_norm_`, after "
            "any unscaling. `check=False` goes on regardless, with no exact guarantee."
        )


def _is_kept(ranks: Ranks, entry: Entry) -> bool:
    return not ranks.any(any(batch.data is None for batch in entry.batches))


def _copies(snapshot: Snapshot, device: torch.device) -> dict[str, Tensor]:
    return {name: buffer.to(device, copy=True) for name, buffer in snapshot.buffers.items()}


def _are_close(mine: Mapping[str, Tensor], real: Mapping[str, Tensor]) -> bool:
    return all(torch.allclose(mine[name], real[name], FAITHFUL, ROUNDING, equal_nan=True) for name in real)


def _mismatch(ranks: Ranks, entry: Entry, found: Tensor) -> float:
    return _relative(ranks, pack(found, entry.storage, found.device).unpack(found), logged_gradient(entry, found))


def _state_mismatch(ranks: Ranks, mine: TrainState, real: TrainState) -> float:
    """A step that a fused optimiser skips fills its state with zeros, which is the same as having none."""
    both, worst = {**mine.optimizer, **real.optimizer}, 0.0
    for kind in sorted({name.split(".")[1] for name in both}):
        names = sorted(name for name in both if name.endswith(f".{kind}"))
        a, b = (
            flatten(point.optimizer.get(name, torch.zeros_like(both[name])) for name in names).to(real.weights)
            for point in (mine, real)
        )
        worst = max(worst, _relative(ranks, a, b))
    return worst


def _relative(ranks: Ranks, a: Tensor, b: Tensor) -> float:
    distance = _distance(ranks, a, b)
    return distance / max(ranks.norm(a), ranks.norm(b)) if 0 < distance < math.inf else distance


def _distance(ranks: Ranks, a: Tensor, b: Tensor) -> float:
    """Never NaN, which would pass every test: two vectors that have both diverged agree, and one alone does not."""
    if math.isfinite(distance := ranks.norm(a - b)):
        return distance
    return math.inf if math.isfinite(ranks.norm(a)) or math.isfinite(ranks.norm(b)) else 0.0
