"""Whether a corrected trajectory holds up, judged by a real round from it. It needs no retrain and no data."""

from dataclasses import dataclass

from torch import Tensor

from fedunlearn.ledger.rounds import Round, RoundLog

MOST_LOSS_RATIO, STRICT_LOSS_RATIO = 1.15, 1.03
"""A true retrain can raise the loss by a tenth. The strict limit is for an attempt that is cheap to better."""
MOST_UNDONE = 0.015
LOSS_FLOOR = 0.1
"""Added to both losses. Where clients fit their rows almost perfectly, a harmless change can double the loss."""


@dataclass(frozen=True)
class Check:
    loss_ratio: float
    """The retained clients' training loss, over what they logged in the same round on the same batches."""
    undone: float
    """The share of the correction that the round took back. On a true retrain the gap holds or widens."""

    def passed(self, strict: bool) -> bool:
        return self.loss_ratio <= (STRICT_LOSS_RATIO if strict else MOST_LOSS_RATIO) and self.undone <= MOST_UNDONE


def check(log: RoundLog, start: Tensor, replayed: Round) -> Check:
    """`replayed` was run from the corrected weights `start`, and `log` still holds the round as it was."""
    logged = log.cohort(replayed.number)
    now, before = (
        sum(share.rows * (cohort[client].loss + LOSS_FLOOR) for client, share in replayed.cohort.items())
        for cohort in (replayed.cohort, logged)
    )
    weights = slice(log.layout.weights_size)
    old_start, old_end = (log.checkpoint(t).weights[weights] for t in (replayed.number - 1, replayed.number))
    v, v_next = start[weights] - old_start, replayed.end.weights[weights] - old_end
    # A correction no larger than a round or two of training cannot be far wrong, however much of it goes.
    scale = float(v.norm() * (v.norm() + 2 * (old_end - old_start).norm()))
    return Check(round(now / before, 4) if before else 1.0, round(float((v - v_next) @ v) / scale, 4) if scale else 0.0)
