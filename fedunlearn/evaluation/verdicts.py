"""Judges a model against retrains: is its gap one that another retrain could have shown?"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.stats import ks_2samp
from scipy.stats import t as student
from torch import nn

from fedunlearn.evaluation.evaluator import Evaluator, Measurements, Metric, Outputs, judged
from fedunlearn.evaluation.results import Finding, Trial, Verdict

FALSE_ALARM = 0.005
"""For each metric. There are about ten."""
KL_MARGIN = 3.0
"""KL between retrains is far from Gaussian, so its limit is this many times the largest seen."""


@dataclass(frozen=True)
class RetrainTest:
    evaluator: Evaluator
    retrained: Measurements
    reordered: Sequence[Measurements]
    """Retrains that differ from it only in batch order."""
    independent: Sequence[Outputs]
    """The outputs of retrains from other initial weights."""
    before: Measurements | None

    @property
    def _judged(self) -> dict[str, Metric]:
        return judged(self.evaluator.task.main_metric)

    def judge(self, method: str, model: nn.Module) -> Trial:
        measured, reference = self.evaluator.read(model), self.retrained
        findings = {
            name: self._finding(name, measured)
            for name in self._judged
            if name in ("kl", *measured.samples)
            or all(name in each.values for each in (measured, reference, *self.reordered))
        }
        old_gap = self._value("kl", self.before) if self.before else 0
        pairs = [(a, b) for a in (reference.outputs, *self.independent) for b in self.independent if a is not b]
        distances = [measured.outputs.divergence(other) for other in self.independent]
        return Trial(
            method=method,
            verdict=_overall(findings, self._judged),
            main_metric=self.evaluator.task.main_metric,
            metrics=measured.metrics,
            findings=findings,
            gap_closed=1 - findings["kl"].value / old_gap if old_gap else None,
            independent_kl=statistics.fmean(distances) if pairs else None,
            independent_noise=statistics.fmean(a.divergence(b) for a, b in pairs) if pairs else None,
            by_class=_gaps(measured.by_class, reference.by_class),
            by_client=_gaps(measured.by_client, reference.by_client),
        )

    def _value(self, name: str, measured: Measurements) -> float:
        if name == "kl":
            return measured.outputs.divergence(self.retrained.outputs)
        if name in measured.samples:
            return float(ks_2samp(measured.samples[name], self.retrained.samples[name]).pvalue)
        return measured.values.get(name, math.nan)

    def _finding(self, name: str, measured: Measurements) -> Finding:
        value, reference = self._value(name, measured), self._value(name, self.retrained)
        others = [self._value(name, other) for other in self.reordered]
        limit = KL_MARGIN * max(others, default=0) if name == "kl" else self._limit(name, [reference, *others])
        verdict: Verdict = "within the noise"
        if not abs(value - reference) <= limit:
            verdict = "outside the noise"
        elif self._judged[name].of_forgetting and not (
            self.before and abs(self._value(name, self.before) - reference) > limit
        ):
            verdict = "cannot tell"  # a model that had forgotten nothing would pass too
        noise = statistics.fmean(abs(other - reference) for other in others) if others else 0.0
        return Finding(
            value=value, retrained=reference, gap=value - reference, noise=noise, limit=limit, verdict=verdict
        )

    def _limit(self, name: str, values: list[float]) -> float:
        """Compute a prediction interval for the difference of two retrains, never less than two rows or steps."""
        if name in self.retrained.samples:  # the retrain's own p-value is 1
            return 1 - FALSE_ALARM
        if len(values) < 2:
            return 0.0
        width = float(student.isf(FALSE_ALARM / 2, len(values) - 1)) * math.sqrt(2) * statistics.stdev(values)
        return max(width, 2.001 * self.evaluator.resolution(name))


def _gaps(ours: dict[str, float], reference: dict[str, float]) -> dict[str, float]:
    return {name: value - reference[name] for name, value in ours.items() if name in reference}


def _overall(findings: dict[str, Finding], kinds: dict[str, Metric]) -> Verdict:
    if any(finding.verdict == "outside the noise" for finding in findings.values()):
        return "outside the noise"
    telling = (f.verdict == "within the noise" for name, f in findings.items() if kinds[name].of_forgetting)
    return "within the noise" if any(telling) else "cannot tell"
