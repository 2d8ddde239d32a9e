"""Check that the log and the loss function describe the training that really took place."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedunlearn.core.tensors import flatten
from fedunlearn.core.trajectory import TrainState
from fedunlearn.errors import Refused
from fedunlearn.online import doubts
from fedunlearn.online.derivatives import Derivatives, Skip
from fedunlearn.online.log import Buffers, Entry, Snapshot, StepLog, pack
from fedunlearn.online.ranks import Ranks
from fedunlearn.online.rule import OptimizerRule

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


def gradient_mismatch(derivatives: Derivatives, entry: Entry, buffers: Buffers) -> float | None:
    """Measure the relative distance between the gradient of the step under way and the loss function's."""
    training = derivatives.training
    if not _is_kept(training.ranks, entry):
        return None
    return _mismatch(training.ranks, entry, derivatives.gradient(entry, training.weights(), buffers))


def check_gradient(derivatives: Derivatives, log: StepLog, entry: Entry) -> None:
    buffers = _copies(log.snapshots[log.origin(entry.step)], derivatives.training.device)
    _refuse_unusable(gradient_mismatch(derivatives, entry, buffers) or 0.0, entry.step)


def check_log(derivatives: Derivatives, log: StepLog, first: int, checked: int | None) -> Findings:
    """Rerun the steps that a deletion at `first` depends on, with nothing deleted, and compare with what happened.

    Every gradient from step `checked` on is computed again. Where that is None, only the largest is.
    """
    return _Rerun(derivatives, log, checked).run(log.origin(first))


class _Rerun:
    """Reruns logged steps from snapshot to snapshot, so that rounding cannot build up."""

    def __init__(self, derivatives: Derivatives, log: StepLog, checked: int | None) -> None:
        self._training, self._derivatives, self._log, self._checked = derivatives.training, derivatives, log, checked
        self._ranks, self._rule = self._training.ranks, OptimizerRule(self._training)
        self._tolerance = ROUNDING if self._training.device.type == "cpu" else FAITHFUL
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
        """Find the step with the largest gradient. If the loop clipped any behind the log's back, it clipped that."""
        rounded, like = self._ranks.any(any(entry.storage != "full" for entry in entries)), self._training.weights()
        sizes = {
            entry.step: self._ranks.norm(entry.unpacked(like))
            for entry in entries
            if entry.gradient is not None and not entry.estimated and (not rounded or entry.step in self._log.snapshots)
        }
        return max((step for step in sizes if math.isfinite(sizes[step])), key=sizes.__getitem__, default=None)

    def _start_from(self, snapshot: Snapshot) -> None:
        self._start = self._state = snapshot.to(self._training.device).state
        self._buffers = _copies(snapshot, self._training.device)
        self._on_track = True
        """Whether `_state` is still where training was. A rounded gradient leads away from there."""
        self._recomputed = False
        """Whether `_state` rests on gradients from `loss`, and not only on logged ones."""

    def _take(self, entry: Entry, check: bool) -> None:
        theta = self._state.weights
        gradient, kept = entry.unpacked(theta), _is_kept(self._ranks, entry)
        rounded = self._ranks.any(entry.storage != "full") and entry.gradient is not None
        if check and not (kept and self._on_track):
            self._found.doubts.setdefault(doubts.UNCHECKED, entry.step)
        elif check:
            self._found.overflows |= self._derivatives.overflows(entry, theta)
        if check and kept and self._on_track and entry.gradient is not None and not entry.estimated:
            again = self._derivatives.gradient(entry, theta, self._buffers)
            self._mismatches[entry.step] = mismatch = _mismatch(self._ranks, entry, again)
            if mismatch > (FAITHFUL if rounded else self._tolerance):
                self._found.doubts.setdefault(doubts.GRADIENT, entry.step)
            if rounded:
                gradient, self._recomputed = again, True
        else:
            self._on_track &= not rounded
            if self._checked is not None and kept and self._training.buffer_names:
                self._derivatives.advance(entry, theta, self._buffers)
        if self._on_track:
            self._state = self._rule(entry, self._state, gradient)

    def _compare(self, real: Snapshot, step: int) -> None:
        if not self._on_track:
            self._found.doubts.setdefault(doubts.UNCHECKED, self._log.origin(step - 1))
            return
        ranks, weights = self._ranks, real.weights
        distance = _distance(ranks, self._state.weights, weights)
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
            (doubts.STATE, _state_mismatch(ranks, self._state, real.state) > FAITHFUL),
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


def _are_close(mine: Buffers, real: Buffers) -> bool:
    return all(torch.allclose(mine[name], real[name], FAITHFUL, ROUNDING, equal_nan=True) for name in real)


def _mismatch(ranks: Ranks, entry: Entry, found: Tensor) -> float:
    return _relative(ranks, pack(found, entry.storage, found.device).unpack(found), entry.unpacked(found))


def _state_mismatch(ranks: Ranks, mine: TrainState, real: TrainState) -> float:
    """Measure the worst relative distance between two states of the optimiser.

    A step that a fused optimiser skips fills its state with zeros, which is the same as having none.
    """
    both, worst = {**mine.optimizer, **real.optimizer}, 0.0
    for kind in sorted({name.split(".")[1] for name in both}):
        names = sorted(name for name in both if name.endswith(f".{kind}"))
        a, b = (
            flatten(state.optimizer.get(name, torch.zeros_like(both[name])) for name in names).to(real.weights)
            for state in (mine, real)
        )
        worst = max(worst, _relative(ranks, a, b))
    return worst


def _relative(ranks: Ranks, a: Tensor, b: Tensor) -> float:
    distance = _distance(ranks, a, b)
    return distance / max(ranks.norm(a), ranks.norm(b)) if 0 < distance < math.inf else distance


def _distance(ranks: Ranks, a: Tensor, b: Tensor) -> float:
    """Measure the distance between two vectors.

    It is never NaN, which would pass every test: two that have both diverged agree, and one alone does not.
    """
    if math.isfinite(distance := ranks.norm(a - b)):
        return distance
    return math.inf if math.isfinite(ranks.norm(a)) or math.isfinite(ranks.norm(b)) else 0.0
