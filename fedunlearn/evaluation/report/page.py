"""Fills in the report's page from a study, and writes it."""

import statistics
from collections.abc import Callable
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from fedunlearn.core import metrics
from fedunlearn.evaluation import tables
from fedunlearn.evaluation.evaluator import judged
from fedunlearn.evaluation.report import charts
from fedunlearn.evaluation.report.template import PAGE
from fedunlearn.evaluation.results import Study, Trial
from fedunlearn.evaluation.tables import Table
from fedunlearn.evaluation.wording import verdict

MAX_TABLE_ROWS = 25
"""Of classes or clients. Beyond that, the worst affected are shown."""


def write_report(study: Study, path: Path) -> None:
    environment = Environment(autoescape=True, undefined=StrictUndefined)
    environment.filters["tone"] = lambda cell: "bad" if "outside" in cell else "good" if "within" in cell else ""
    receipts = [(seed.seed, r) for seed in study.seeds for trial in seed.trials for r in trial.receipts]
    listing = [[r.id, str(seed), r.action, str(r.target), str(r.method), r.guarantee or ""] for seed, r in receipts]
    page = environment.from_string(PAGE).render(
        study=study,
        main_metric=metrics.title(study.main_metric),
        verdict=verdict(study),
        summary=tables.summary(study),
        charts=charts.draw(study),
        measures=_measures(study),
        by_class=_effects(study, "class", lambda trial: trial.by_class),
        by_client=_effects(study, "client", lambda trial: trial.by_client),
        receipts=[["receipt", "seed", "action", "target", "method", "guarantee"], *listing],
        signed="\n\n".join(receipt.model_dump_json() for _, receipt in receipts),
    )
    path.write_text(page, encoding="utf-8")


def _measures(study: Study) -> Table:
    if len(study.seeds) == len(study.seeds[0].trials) == 1:
        return tables.findings(study.seeds[0].trials[0])
    methods = study.by_method()

    def cell(name: str, trials: list[Trial]) -> str:
        found = [trial.findings[name] for trial in trials if name in trial.findings]
        outside = sum(finding.verdict == "outside the noise" for finding in found)
        suffix = f" ({outside} outside)" if outside else ""
        return f"{statistics.fmean(f.value for f in found):.3g}{suffix}" if found else ""

    kinds = judged(study.main_metric)
    rows = [[metric.title, *(cell(name, trials) for trials in methods.values())] for name, metric in kinds.items()]
    return [["measure", *methods], *(row for row in rows if any(row[1:]))]


def _effects(study: Study, title: str, gaps_of: Callable[[Trial], dict[str, float]]) -> Table:
    methods = {method: [*map(gaps_of, trials)] for method, trials in study.by_method().items()}
    names = dict.fromkeys(name for seeds in methods.values() for gaps in seeds for name in gaps)
    means = {
        name: [statistics.fmean([gaps[name] for gaps in seeds if name in gaps] or [0]) for seeds in methods.values()]
        for name in names
    }
    shown = list(means)
    if len(shown) > MAX_TABLE_ROWS:
        shown = sorted(means, key=lambda name: min(means[name]))[:MAX_TABLE_ROWS]
    return [[title, *methods], *([name, *(f"{100 * gap:+.1f}" for gap in means[name])] for name in shown)]
