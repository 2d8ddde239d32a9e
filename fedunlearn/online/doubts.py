"""The reasons for which a replay is not called exact. Each is kept with the first step that gave it."""

from collections.abc import Sequence
from itertools import pairwise

from fedunlearn.online.audit import Audit
from fedunlearn.online.derivatives import Skip
from fedunlearn.online.log import StepLog
from fedunlearn.online.removal import Removal
from fedunlearn.online.training import Training

UNCHECKED = "Not every step from {step} on was checked against `loss`."
GRADIENT = "`loss` does not quite give the gradient of step {step}. Any autocast must be inside it."
WEIGHTS = "The logged steps do not quite lead to the weights before step {step}."
STATE = "The optimiser's state was changed outside `optimizer.step()` before step {step}."
BUFFERS = "A buffer was changed before step {step} by something other than a registered forward pass."
REACH = "Step {step} reaches other parameters than the optimiser moved then."
OVERFLOWS = "Step {step} overflows without the data, so the loop would have skipped it."
EDITED = "The loop edits gradients, and may have clipped step {step}'s. Clip with the cleaner's `clip_grad_norm_`."
SKIP = "The loop skipped batches before step {step}, and might not have done so without the data."
SCALE = "The loss scale at step {step} might have been another without the data."
SCHEDULE = "ReduceLROnPlateau might have set other learning rates after step {step} without the data."
INHERITED = "The deletion at step {step} had doubts, and it rewrote steps that this one reruns."


def inherited(earlier: Sequence[Audit], begin: int) -> dict[str, int]:
    """Carry over the doubts of an earlier deletion that rewrote steps after `begin`.

    A rewritten step agrees with `loss` whatever the loop did, so checking it again would prove nothing.
    """
    steps = [audit.applied_at for audit in earlier if audit.doubts and audit.applied_at > begin]
    return {INHERITED: steps[0]} if steps else {}


def about_decisions(
    training: Training, log: StepLog, removal: Removal, before: set[Skip], after: set[Skip]
) -> dict[str, int]:
    """Find the loop's decisions that a replay repeats, but that the loop might not have made without the data.

    `before` and `after` are this rank's skips that overflow with the data and without it.
    """
    ranks, first, found = training.ranks, removal.steps[0], set[tuple[int, str]]()
    before, after = ranks.union(before), ranks.union(after)
    uses = [(step, batch) for step, batch in log.uses() if step >= first]
    skipped = [((step, batch.attempt), batch) for step, batch in uses if not batch.counts]
    touched = ranks.union({skip for skip, batch in skipped if removal.touches(batch)})
    left = ranks.union({skip for skip, batch in skipped if not removal.drops(batch)})
    for skip, batch in skipped:
        if skip not in left:
            if batch.scale != 1 and (batch.fate == "lost" or (batch.fate == "discarded" and skip in before)):
                found.add((skip[0], SCALE))  # a scaler backs off at each overflow
        elif skip not in after:
            by_choice = batch.fate == "discarded" and skip not in before
            if skip in touched or (skip[0] > first and not by_choice):
                found.add((skip[0], SKIP))
    # A scaler grows after a number of good steps, so it grows later if one of them goes.
    emptied = min(removal.emptied, default=log.step)
    found |= {(step, SCALE) for (_, a), (step, b) in pairwise(uses) if step > emptied and b.scale > a.scale}
    if training.has_plateau_scheduler():
        found.add((first, SCHEDULE))
    return {cause: step for step, cause in sorted(ranks.union(found), reverse=True)}
