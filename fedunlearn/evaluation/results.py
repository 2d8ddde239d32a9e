"""The results of an audit or a comparison. They hold figures, never tensors."""

from typing import Literal

from pydantic import BaseModel

from fedunlearn.storage.request import Request

Verdict = Literal["within the noise", "outside the noise", "cannot tell"]
Curve = list[float]
"""The main metric on test rows after round 0, 1, 2 and so on."""


class Finding(BaseModel, frozen=True):
    value: float
    retrained: float
    gap: float
    noise: float
    """The mean of the same gap for retrains that differ only in batch order."""
    limit: float
    """The largest gap that such a retrain is expected to show."""
    verdict: Verdict


class Cost(BaseModel, frozen=True):
    seconds: float
    client_rounds: int
    bytes_sent: int | None = None


class Trial(BaseModel, frozen=True):
    """The result of one method on one seed."""

    method: str
    verdict: Verdict | None = None
    main_metric: str = "accuracy"
    metrics: dict[str, float] = {}
    """All of the task's, on the test rows. Only the main one is judged."""
    findings: dict[str, Finding] = {}
    gap_closed: float | None = None
    independent_kl: float | None = None
    """From retrains that started from other weights, which favour no method for following the old trajectory."""
    independent_noise: float | None = None
    ulira_auc: float | None = None
    by_class: dict[str, float] = {}
    by_client: dict[str, float] = {}
    """These two are gaps in the main metric to the retrain."""
    cost: Cost | None = None
    curve: Curve = []
    receipts: list[Request] = []
    error: str | None = None


class Seed(BaseModel, frozen=True):
    seed: int
    took_hold: bool
    """Whether the trained model differed from the retrain by more than the noise. If not, the seed shows little."""
    before: Trial | None
    retrained_metrics: dict[str, float] = {}
    retrained_curve: Curve
    retraining_seconds: float
    trials: list[Trial]
    log_bytes: int
    log_seconds: float | None
    """What writing the log adds to training."""


class Study(BaseModel, frozen=True):
    target: str
    scenario: str
    seeds: list[Seed]
    notes: list[str] = []

    @property
    def main_metric(self) -> str:
        trials = (trial for trials in self.by_method().values() for trial in trials if trial.findings)
        return next(trials, Trial(method="")).main_metric

    def by_method(self) -> dict[str, list[Trial]]:
        """Group the trials by method. The model from before the request comes first."""
        methods: dict[str, list[Trial]] = {}
        for seed in self.seeds:
            for trial in filter(None, [seed.before, *seed.trials]):
                methods.setdefault(trial.method, []).append(trial)
        return methods


SITES_ONLY = (
    "This is only what the remaining sites can compute on their own rows. With no retrain to compare against, and "
    "none of the forgotten data, it can show damage, but not that anything was forgotten."
)


class SiteAudit(BaseModel, frozen=True):
    accuracy: float | None
    """On the rows that sites hold out, pooled. None where no site has measured the served model."""
    metrics: dict[str, float]
    """All of the task's, likewise."""
    checks: dict[str, dict[str, object]]
    """For each erasure, what its replayed rounds showed."""
    note: str = SITES_ONLY
