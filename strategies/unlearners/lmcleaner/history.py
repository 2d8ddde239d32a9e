"""What the corrections so far have left in a run: their error, and the noise that was added to cover it."""

from dataclasses import replace
from typing import Self

from pydantic import BaseModel
from torch import Tensor

from fedunlearn.core.trajectory import TrainState
from fedunlearn.methods import privacy
from fedunlearn.methods.noise import GaussianMechanism
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.request import Request
from fedunlearn.storage.rounds import RoundLog
from fedunlearn.storage.store import Staged

KIND = "corrections"
DELTA = 1e-5
CONDITION = "the error of the correction being no larger than the correction itself"


class Noise(BaseModel, frozen=True):
    """The record of one request's Gaussian noise."""

    epsilon: float
    delta: float
    multiplier: float
    error_bound: float
    total_epsilon: float
    conditional_on: str = CONDITION


class History(BaseModel, frozen=True):
    """The error and noise of the corrections so far. It is stored with each, so a restore takes it back too."""

    guessed: float = 0.0
    """The share of the latest correction, and of the unchecked ones under it, that rests on a model of curvature."""
    estimated_kl: float | None = None
    multipliers: tuple[float, ...] = ()
    corrected_at: int | None = None
    """How many rounds the run had when a round was last shifted. A correction may draw on any of them."""

    @classmethod
    def of(cls, folder: RunFolder) -> Self:
        stored, log = folder.store.get(KIND, 0), RoundLog(folder)
        history = cls(**stored.notes) if stored else cls(multipliers=_format_1_multipliers(folder))
        return (
            cls(estimated_kl=0.0, corrected_at=0, multipliers=history.multipliers)
            if log.is_exact(log.rounds)
            else history
        )

    def owes_nothing_to(self, folder: RunFolder, request: Request) -> bool:
        """Say whether the corrections so far cannot have drawn on the rows that a request has found."""
        done = [earlier for earlier in folder.exclusions().in_force if earlier.state == "done"]
        unasked = any(earlier.target.whole_clients and earlier.guarantee == "approximate" for earlier in done)
        if not request.found or (request.target.subjects and unasked) or any(r.guarantee == "none" for r in done):
            return False
        starts = (rounds.start for rounds in request.found.rounds.values())
        return all(self.corrected_at is not None and self.corrected_at < start for start in starts)

    def stage(self, folder: RunFolder) -> Staged:
        return folder.store.stage(KIND, 0, notes=self.model_dump(mode="json"))

    def add_noise(self, request: Request, state: TrainState, logged: Tensor, size: int) -> tuple[TrainState, Noise]:
        """Add the noise that a request asks for. The size of the correction stands as the bound on its error.

        The rounds that follow see no forgotten data, so they keep the guarantee.
        """
        assert request.epsilon
        bound, delta = float((state.weights - logged)[:size].norm()), request.delta or DELTA
        multiplier, weights = privacy.noise_multiplier(request.epsilon, delta), state.weights.clone()
        weights[:size] += GaussianMechanism(multiplier).noise(weights[:size].shape, bound).to(weights)
        total = privacy.total_epsilon([*self.multipliers, multiplier], delta)
        noise = Noise(
            epsilon=request.epsilon, delta=delta, multiplier=multiplier, error_bound=bound, total_epsilon=total
        )
        return replace(state, weights=weights), noise


def _format_1_multipliers(folder: RunFolder) -> list[float]:
    """Read the noise of a format 1 run, which recorded it in its receipts alone."""
    noised = (r for r in folder.exclusions().in_force if r.epsilon and r.guarantee == "approximate")
    return [request.details["noise"]["multiplier"] for request in noised if "noise" in request.details]
