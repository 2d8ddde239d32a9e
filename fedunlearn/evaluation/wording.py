"""A study's verdict in plain words."""

import statistics

from fedunlearn.core.metrics import in_a_line
from fedunlearn.evaluation.evaluator import judged
from fedunlearn.evaluation.results import Study, Trial
from fedunlearn.methods.table import STRATEGIES


def verdict(study: Study) -> list[str]:
    """Put a study's verdict in sentences, of which the first is the answer."""
    trials = [trial for seed in study.seeds for trial in seed.trials]
    lines = _of_one(trials[0]) if len(trials) == 1 else _of_many(study)
    if len(trials) == 1 and trials[0].metrics:
        ours, theirs = map(in_a_line, (trials[0].metrics, study.seeds[0].retrained_metrics))
        lines += [f"On test rows it has {ours}.", f"The retrain has {theirs}."]
    if idle := [str(seed.seed) for seed in study.seeds if not seed.took_hold and seed.before]:
        lines.append(
            f"On seed {', '.join(idle)} the model barely learnt what the target taught, so its removal shows little."
        )
    return [*lines, *(f"{trial.method} failed: {trial.error}" for trial in trials if trial.error), *study.notes]


def _of_one(trial: Trial) -> list[str]:
    kinds = judged(trial.main_metric)
    outside = [kinds[name].title for name, f in trial.findings.items() if f.verdict == "outside the noise"]
    answer = {
        "within the noise": "the model is within the noise of one that never saw the target, on every measure.",
        "outside the noise": f"the model can be told from one that never saw the target, by: {'; '.join(outside)}.",
        "cannot tell": "these tests cannot tell whether anything was forgotten: an unchanged model would pass too.",
        None: "there is no model to test.",
    }[trial.verdict]
    closed = [f"It closed {trial.gap_closed:.1%} of the gap to retraining."] if trial.gap_closed is not None else []
    return [f"After {trial.method}, {answer}", *closed]


def _of_many(study: Study) -> list[str]:
    methods = {name: trials for name, trials in study.by_method().items() if name != "before"}
    passed = [name for name, trials in methods.items() if all(t.verdict == "within the noise" for t in trials)]
    lines = [f"Within the noise of retraining on every seed: {', '.join(passed) or 'no method'}."]
    closed = {
        name: statistics.fmean(trial.gap_closed or 0 for trial in trials)
        for name, trials in methods.items()
        if name not in ("retrain", *STRATEGIES) and all(trial.gap_closed is not None for trial in trials)
    }
    if closed:
        best = max(closed, key=closed.__getitem__)
        lines.append(f"Short of exact methods, {best} comes closest: it closes {closed[best]:.1%} of the gap.")
    return lines
