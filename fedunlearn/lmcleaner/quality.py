"""How close a corrected trajectory is likely to be to retraining. It needs no retrain and no forgotten data."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from fedunlearn.ledger.rounds import Round, RoundLog
from fedunlearn.rules import weighted_mean

Verdict = Literal["good", "fair", "poor"]

LOSS_FLOOR = 0.1
"""Added to both losses. Where clients fit their rows almost perfectly, a harmless change can double the loss."""
MOST_GUESSED, EASY_GUESSED = 0.3, 0.35
"""Past the first, a sweep alone is poor. Past the second, two real rounds are not tried."""


@dataclass(frozen=True)
class Check:
    """What one real round says of the corrected weights that it started from."""

    loss_ratio: float
    """The retained clients' training loss, over what they logged in the same round on the same batches."""
    undone: float
    """The share of the correction that the round took back."""
    surprise: float
    """How far the real updates lay from those that the sweep predicted, as a share of the correction."""

    def within(self, limits: "Check") -> bool:
        return all(figure <= limit for figure, limit in zip(vars(self).values(), vars(limits).values(), strict=True))

    @property
    def verdict(self) -> Verdict:
        return "good" if self.within(GOOD) else "fair" if self.within(FAIR) else "poor"

    def record(self) -> dict[str, Any]:
        """KL is quadratic in the weights, so a share of the correction leaves its square of the gap."""
        return vars(self) | _quality(self.verdict, self.surprise**2, "a real round")


GOOD = Check(loss_ratio=1.1, undone=0.03, surprise=0.12)
FAIR = Check(loss_ratio=1.15, undone=0.04, surprise=0.5)
"""A true retrain can raise the loss by a tenth, and in a chaotic network it is a surprise to any prediction."""


def check(log: RoundLog, start: Tensor, real: Round, predicted: Round | None) -> Check:
    """Both rounds went from the corrected weights `start`, and `log` still holds the round as it was."""
    logged, weights = log.cohort(real.number), slice(log.layout.weights_size)
    now, before = (
        sum(share.rows * (cohort[client].loss + LOSS_FLOOR) for client, share in real.cohort.items())
        for cohort in (real.cohort, logged)
    )
    old_start, old_end = (log.checkpoint(t).weights[weights] for t in (real.number - 1, real.number))
    v, v_next = start[weights] - old_start, real.end.weights[weights] - old_end
    # A correction no larger than a round or two of training cannot be far wrong, however much of it goes.
    size, scale = float(v.norm()), float(v.norm() + 2 * (old_end - old_start).norm())
    miss = _miss(real, predicted) if predicted else None
    return Check(
        loss_ratio=round(now / before, 4) if before else 1.0,
        undone=round(float((v - v_next) @ v) / (size * scale), 4) if size else 0.0,
        surprise=round(float((v_next - v if miss is None else miss[weights]).norm()) / scale, 4) if scale else 0.0,
    )


def guessed_share(log: RoundLog, guessed: Tensor | float) -> float:
    """What the curvature supplied to a sweep, as a share of all of training's move."""
    weights = slice(log.layout.weights_size)
    moved = (log.checkpoint(log.rounds).weights - log.checkpoint(0).weights)[weights].norm()
    return float(guessed[weights].norm() / moved) if isinstance(guessed, Tensor) and moved else 0.0


def from_the_log(guessed: float, earlier: float) -> dict[str, Any]:
    """`earlier` is the guessed share of the erasure before, if no real round has been run again since."""
    share = math.hypot(earlier, guessed)
    return {"guessed": round(share, 4)} | _quality("poor" if share > MOST_GUESSED else "fair", share**2 / 3, "the log")


def _miss(real: Round, predicted: Round) -> Tensor | None:
    """The mean real update less the mean predicted one, over the clients that both have."""
    rows = {client: share.rows for client, share in real.cohort.items() if client in predicted.cohort}
    if not rows:
        return None
    ours, theirs = (weighted_mean(done.updates, [rows.get(c, 0) for c in done.cohort]) for done in (real, predicted))
    return ours - theirs


def _quality(verdict: Verdict, gap: float, basis: str) -> dict[str, Any]:
    return {"quality": verdict, "gap_left": round(min(gap, 1.0), 4), "judged_by": basis}
