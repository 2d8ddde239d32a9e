"""The record of one pass over the log."""

from dataclasses import dataclass
from typing import Literal

from fedunlearn.methods.lmcleaner.curvature import Mode
from fedunlearn.online.batches import Id


@dataclass(frozen=True)
class Audit:
    """The record of one deletion.

    `dataclasses.asdict` of it is plain JSON. `v` is the change to the weights, before any noise.
    """

    batches: tuple[Id, ...]
    samples: tuple[Id, ...]
    steps: tuple[int, ...]
    """`tz`: the steps that used them."""
    applied_at: int
    """`τ`: the number of steps taken so far."""
    refeed: tuple[Id, ...]
    """Samples that went with a deleted batch, but were not named themselves."""
    method: Literal["correct", "replay"]
    guarantee: Literal["exact", "approximate", "conditional"]
    """`conditional` is (ε, δ)-unlearning, provided that `bound` really bounds the error."""
    norm: float
    sha256: str
    mismatch: float | None
    """How far the loss function was from reproducing a logged gradient, relatively. None if unchecked."""
    stale_buffers: bool
    """Running statistics could not be redone, because the batches were not kept."""
    gradient_calls: int
    bound: float
    """`C·γ^K*·‖v0‖`, an estimate of the distance to retraining."""
    mode: Mode | None = None
    curvature_calls: int = 0
    horizon: int = 0
    """`K*`: the steps that used curvature."""
    initial_norm: float = 0.0
    gamma: float = 1.0
    damping: float = 0.0
    """The largest that any step used."""
    damped_steps: int = 0
    """Steps that would have expanded `v`."""
    noise_multiplier: float | None = None
    noise_std: float = 0.0
    delta: float | None = None
    total_epsilon: float | None = None
    """At `delta`, over all the noise that this model has been given."""
    doubts: tuple[str, ...] = ()
    """How this pass may differ from the loop that it reran. A replay is `exact` only if there are none."""
