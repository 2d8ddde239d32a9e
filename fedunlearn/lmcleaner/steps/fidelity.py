"""Check that the log and the loss function describe the training that really took place."""

import math

from torch import Tensor

from fedunlearn.errors import Refused
from fedunlearn.lmcleaner.steps.derivatives import Derivatives
from fedunlearn.lmcleaner.steps.log import Entry, StepLog
from fedunlearn.lmcleaner.steps.rule import OptimizerRule, logged_gradient
from fedunlearn.lmcleaner.steps.storage import pack
from fedunlearn.lmcleaner.steps.training import Training

FAITHFUL = 1e-3
"""A relative mismatch that kernels which are not deterministic can explain."""
_USABLE = 0.05


def check_gradient(
    training: Training, derivatives: Derivatives, log: StepLog, entry: Entry, theta: Tensor
) -> float | None:
    """The relative distance between a logged gradient and the one that the loss function gives."""
    ranks = training.ranks
    if ranks.any(any(batch.data is None for batch in entry.batches)):
        return None
    saved = log.snapshots[log.origin(entry.step)].buffers
    found = derivatives.gradient(entry, theta, {name: b.to(theta.device, copy=True) for name, b in saved.items()})
    found, logged = pack(found, entry.storage, theta.device).unpack(theta), logged_gradient(entry, theta)
    size = max(ranks.norm(logged), ranks.norm(found))
    mismatch = ranks.norm(found - logged) / size if size else 0.0
    if mismatch > _USABLE:
        raise Refused(
            f"`loss(model, batch)` does not give the gradient that the optimiser got at step {entry.step}: "
            f"they differ by {mismatch:.0%}. Call `register_step` just before each forward pass, with the "
            "`weight` that the loop multiplies that loss by, and clip with the cleaner's `clip_grad_norm_`. "
            "`check=False` goes on regardless, with no exact guarantee."
        )
    return mismatch


def check_log(training: Training, derivatives: Derivatives, log: StepLog, first: int) -> float | None:
    """Check the steps that a deletion at `first` depends on, at the price of one gradient."""
    ranks, entries = training.ranks, log.since(origin := log.origin(first))
    now, start = training.weights(), log.snapshots[origin].to(training.device).point
    rounded = ranks.any(any(entry.storage != "full" for entry in entries))
    sizes = {
        entry.step: ranks.norm(logged_gradient(entry, now))
        for entry in entries
        if entry.gradient is not None and not entry.estimated and (not rounded or entry.step in log.snapshots)
    }
    # If the loop clipped any gradient behind the log's back, it clipped the largest.
    step = max((step for step in sizes if math.isfinite(sizes[step])), key=sizes.__getitem__, default=None)
    theta = log.snapshots[step].point.weights.to(now) if step in log.snapshots else None
    if not rounded:
        for s, point in enumerate(OptimizerRule(training).trajectory(start, entries), origin):
            theta = point.weights if s == step else theta
        if ranks.norm(point.weights - now) > FAITHFUL * ranks.norm(start.weights - now):
            raise Refused(
                f"The weights were changed outside `optimizer.step()` after step {origin}, so the log "
                "does not lead to them. Load the model, the optimiser and the cleaner from the same checkpoint."
            )
    return (
        None
        if step is None or theta is None
        else check_gradient(training, derivatives, log, entries[step - origin], theta)
    )
