"""Lays a study out as tables: for the terminal and the report, and as CSV."""

import csv
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from fedunlearn.core import metrics
from fedunlearn.evaluation.evaluator import judged
from fedunlearn.evaluation.results import Study, Trial
from fedunlearn.standalone.answers import as_cell

Table = list[list[str]]
"""The first row is the header."""
Figure = tuple[str, Callable[[Trial], float | None], float, int]
"""A column's title, how to get it from a trial, a factor, and the digits after the point."""


def _value(name: str) -> Callable[[Trial], float | None]:
    return lambda trial: trial.findings[name].value if name in trial.findings else None


def _metric(name: str) -> Figure:
    share = name in metrics.SHARES
    return metrics.title(name) + " %" * share, lambda trial: trial.metrics.get(name), *((100, 1) if share else (1, 3))


COLUMNS: list[Figure] = [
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
    everyone = [trial for trials in methods.values() for trial in trials]
    columns = [*map(_metric, dict.fromkeys(name for trial in everyone for name in trial.metrics)), *COLUMNS]
    columns = [column for column in columns if any(column[1](trial) is not None for trial in everyone)]
    rows = [
        [method, *(mean_and_spread([get(t) for t in trials], *style) for _, get, *style in columns), outcome(trials)]
        for method, trials in methods.items()
    ]
    return [["method", *(title for title, *_ in columns), "verdict"], *rows]


def findings(trial: Trial) -> Table:
    kinds = judged(trial.main_metric)
    rows = [
        [kinds[name].title, *(f"{n:.3g}" for n in (f.value, f.retrained, f.gap, f.noise, f.limit)), f.verdict]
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
                plain |= {f"test_{n}": value for n, value in trial.metrics.items() if n != trial.main_metric}
                plain |= trial.cost.model_dump() if trial.cost else {}
                writer.writerows(
                    [*start, name, "", value, "", "", ""] for name, value in plain.items() if value is not None
                )
                for group, gaps in (("class", trial.by_class), ("client", trial.by_client)):
                    measure = f"{group}_{trial.main_metric}"
                    writer.writerows([*start, measure, as_cell(name), "", gap, "", ""] for name, gap in gaps.items())
