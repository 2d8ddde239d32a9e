"""Lays a study out as tables: for the terminal and the report, and as CSV."""

import csv
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from fedunlearn.evaluation.evaluator import METRICS
from fedunlearn.evaluation.results import Study, Trial
from fedunlearn.serving.output import as_cell

Table = list[list[str]]
"""The first row is the header."""


def _value(name: str) -> Callable[[Trial], float | None]:
    return lambda trial: trial.findings[name].value if name in trial.findings else None


# A title, how to get it from a trial, a factor, and the digits after the point.
COLUMNS: list[tuple[str, Callable[[Trial], float | None], float, int]] = [
    ("accuracy %", _value("test_accuracy"), 100, 1),
    ("lesson %", _value("lesson"), 100, 1),
    ("KL", _value("kl"), 1, 3),
    ("gap closed %", lambda trial: trial.gap_closed, 100, 1),
    ("KL, other weights", lambda trial: trial.independent_kl, 1, 3),
    ("U-LiRA AUC", lambda trial: trial.ulira_auc, 1, 2),
    ("seconds", lambda trial: trial.cost.seconds if trial.cost else None, 1, 1),
    ("rounds", lambda trial: trial.cost.client_rounds if trial.cost else None, 1, 0),
]


def summary(study: Study) -> Table:
    """Make a row for each method: means over seeds, ± one standard deviation."""
    methods = study.by_method()
    columns = [c for c in COLUMNS if any(c[1](trial) is not None for trials in methods.values() for trial in trials)]
    rows = [
        [method, *(mean_and_spread([get(t) for t in trials], *style) for _, get, *style in columns), outcome(trials)]
        for method, trials in methods.items()
    ]
    return [["method", *(title for title, *_ in columns), "verdict"], *rows]


def findings(trial: Trial) -> Table:
    rows = [
        [METRICS[name].title, *(f"{n:.3g}" for n in (f.value, f.retrained, f.gap, f.noise, f.limit)), f.verdict]
        for name, f in trial.findings.items()
    ]
    return [["measure", "this model", "retrained", "gap", "noise floor", "limit", "verdict"], *rows]


def outcome(trials: Sequence[Trial]) -> str:
    counts = Counter(trial.verdict or "failed" for trial in trials)
    return ", ".join(f"{verdict} ({n})" if len(counts) > 1 else verdict for verdict, n in counts.most_common())


def mean_and_spread(values: Sequence[float | None], factor: float, digits: float) -> str:
    """Format the mean of the known values, with their standard deviation where they differ.

    >>> mean_and_spread([0.5, None, 0.7], 100, 1)
    '60.0 ± 14.1'
    """
    known = [factor * value for value in values if value is not None]
    spread = f" ± {statistics.stdev(known):.{digits}f}" if len(set(known)) > 1 else ""
    return f"{statistics.fmean(known):.{digits}f}{spread}" if known else ""


def as_text(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    aligns = ["<", *">" * (len(widths) - 2), "<"]
    lines = ("  ".join(f"{cell:{a}{w}}" for cell, a, w in zip(row, aligns, widths, strict=True)) for row in table)
    return "\n".join(line.rstrip() for line in lines)


def write_csv(study: Study, path: Path) -> None:
    """Write a study with one figure a line, so that any tool can pivot it."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["seed", "method", "measure", "of", "value", "gap", "noise", "verdict"])
        for seed in study.seeds:
            for trial in filter(None, [seed.before, *seed.trials]):
                start = [seed.seed, as_cell(trial.method)]
                writer.writerows([*start, n, "", f.value, f.gap, f.noise, f.verdict] for n, f in trial.findings.items())
                plain = trial.model_dump(include={"gap_closed", "independent_kl", "independent_noise", "ulira_auc"})
                plain |= trial.cost.model_dump() if trial.cost else {}
                writer.writerows(
                    [*start, name, "", value, "", "", ""] for name, value in plain.items() if value is not None
                )
                for measure, gaps in (("class_accuracy", trial.by_class), ("client_accuracy", trial.by_client)):
                    writer.writerows([*start, measure, as_cell(name), "", gap, "", ""] for name, gap in gaps.items())
