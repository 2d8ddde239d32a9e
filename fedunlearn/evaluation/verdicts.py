"""Judges a model against retrains: is its gap one that another retrain could have shown?"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.stats import t as student
from torch import Tensor, nn

from fedunlearn.core.schema import Label
from fedunlearn.evaluation.evaluator import METRICS, Evaluator, Measurements
from fedunlearn.evaluation.results import Finding, Trial, Verdict
from fedunlearn.tasks.classification import categorical_kl

FALSE_ALARM = 0.005
"""For each metric. There are about ten."""
KL_MARGIN = 3.0
"""KL between retrains is far from Gaussian, so its limit is this many times the largest seen."""


kl = categorical_kl


@dataclass(frozen=True)
class RetrainTest:
    evaluator: Evaluator
    retrained: Measurements
    reordered: Sequence[Measurements]
    """Retrains that differ from it only in batch order."""
    independent: Sequence[Tensor]
    """The outputs of retrains from other initial weights."""
    before: Measurements | None
    classes: Sequence[Label]

    def judge(self, method: str, model: nn.Module) -> Trial:
        measured, reference = self.evaluator.read(model), self.retrained
        findings = {
            name: self._finding(name, measured)
            for name in METRICS
            if name == "kl" or (name in reference.values and name in measured.values)
        }
        old_gap = self._value("kl", self.before) if self.before else 0
        pairs = [(a, b) for a in (reference.outputs, *self.independent) for b in self.independent if a is not b]
        distances = [kl(measured.outputs, other) for other in self.independent]
        return Trial(
            method=method,
            verdict=_overall(findings),
            findings=findings,
            gap_closed=1 - findings["kl"].value / old_gap if old_gap else None,
            independent_kl=statistics.fmean(distances) if pairs else None,
            independent_noise=statistics.fmean(kl(*pair) for pair in pairs) if pairs else None,
            by_class={str(self.classes[c]): value - reference.by_class[c] for c, value in measured.by_class.items()},
            by_client={c: value - reference.by_client[c] for c, value in measured.by_client.items()},
        )

    def _value(self, name: str, measured: Measurements) -> float:
        return kl(measured.outputs, self.retrained.outputs) if name == "kl" else measured.values[name]

    def _finding(self, name: str, measured: Measurements) -> Finding:
        value, reference = self._value(name, measured), self._value(name, self.retrained)
        others = [self._value(name, other) for other in self.reordered]
        limit = KL_MARGIN * max(others, default=0) if name == "kl" else self._limit(name, [reference, *others])
        verdict: Verdict = "within the noise"
        if not abs(value - reference) <= limit:
            verdict = "outside the noise"
        elif METRICS[name].of_forgetting and not (
            self.before and abs(self._value(name, self.before) - reference) > limit
        ):
            verdict = "cannot tell"  # a model that had forgotten nothing would pass too
        noise = statistics.fmean(abs(other - reference) for other in others) if others else 0.0
        return Finding(
            value=value, retrained=reference, gap=value - reference, noise=noise, limit=limit, verdict=verdict
        )

    def _limit(self, name: str, values: list[float]) -> float:
        """Compute a prediction interval for the difference of two retrains, never less than two rows or steps."""
        if len(values) < 2:
            return 0.0
        width = float(student.isf(FALSE_ALARM / 2, len(values) - 1)) * math.sqrt(2) * statistics.stdev(values)
        return max(width, 2.001 * self.evaluator.resolution(name))


def _overall(findings: dict[str, Finding]) -> Verdict:
    if any(finding.verdict == "outside the noise" for finding in findings.values()):
        return "outside the noise"
    telling = (f.verdict == "within the noise" for name, f in findings.items() if METRICS[name].of_forgetting)
    return "within the noise" if any(telling) else "cannot tell"
