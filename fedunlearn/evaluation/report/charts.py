"""The report's charts, as inline SVG. They are drawn narrow, so that their text stays legible on a phone."""

import io
import statistics

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedunlearn.core import metrics
from fedunlearn.evaluation.results import Study
from fedunlearn.methods.table import STRATEGIES

BLUE, GREY, RED, PALE = "#1f5fa8", "#6b7280", "#b3261e", "#dfe8dc"
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "fedunlearn",
    "text.parse_math": False,  # names are users' text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "legend.frameon": False,
}
MIN_KL = 1e-5
"""Where an exact result is drawn on a logarithmic axis."""


def draw(study: Study) -> dict[str, Markup]:
    charts = {}
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        for chart in (curves, gaps, costs):
            figure = Figure(figsize=(4.4, 3.1), layout="constrained")
            chart(figure.subplots(), study)
            svg = io.StringIO()
            figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
            charts[chart.__name__] = Markup(svg.getvalue()[svg.getvalue().index("<svg") :])  # matplotlib escapes text
    return charts


def curves(axes: Axes, study: Study) -> None:
    seed = study.seeds[0]
    if seed.before and seed.before.curve:
        axes.plot(seed.before.curve, color=RED, linestyle=":", label="with the target")
    axes.plot(seed.retrained_curve, color=GREY, linestyle="--", label="retrained without it")
    for trial in [trial for trial in seed.trials if trial.curve][:1]:
        axes.plot(trial.curve, color=BLUE, label=f"the log after {trial.method}")
    rounds = sorted(
        {r.round for trial in seed.trials for r in trial.receipts if r.round is not None and r.method not in STRATEGIES}
    )
    for position, number in enumerate(rounds):
        axes.axvline(number, color="black", linewidth=0.8, label=None if position else "request")
    axes.set(xlabel="round", ylabel=f"test {metrics.title(study.main_metric)}")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if study.main_metric in metrics.SHARES:
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.legend(loc="lower center")


def gaps(axes: Axes, study: Study) -> None:
    methods = {name: [t for t in trials if t.findings] for name, trials in study.by_method().items()}
    for row, trials in enumerate(methods.values()):
        for trial in trials:
            finding = trial.findings["kl"]
            outside = finding.verdict == "outside the noise"
            axes.barh(row, max(finding.limit, MIN_KL), height=0.8, color=PALE, zorder=0)
            axes.plot(max(finding.noise, MIN_KL), row, "|", color=GREY, markersize=10)
            axes.plot(max(finding.value, MIN_KL), row, "X" if outside else "o", color=RED if outside else BLUE)
    axes.set_yticks(range(len(methods)), list(methods))
    axes.invert_yaxis()
    _logarithmic(axes, "x")


def costs(axes: Axes, study: Study) -> None:
    points = []
    for name, trials in study.by_method().items():
        if spent := [(t.cost.seconds, t.findings["kl"].value) for t in trials if t.cost and t.findings]:
            seconds, kl = (statistics.fmean(column) for column in zip(*spent, strict=True))
            points.append((max(kl, MIN_KL), seconds, name))
    if "retrain" not in study.by_method():
        points.append((MIN_KL, statistics.fmean(seed.retraining_seconds for seed in study.seeds), "retrain"))
    for number, (kl, seconds, name) in enumerate(sorted(points)):
        axes.plot(seconds, kl, "osD^v<>PX*h"[number % 11], label=name, alpha=0.85)
    axes.set_xlabel("seconds")
    axes.set_xlim(left=-0.04 * axes.get_xlim()[1])
    _logarithmic(axes, "y")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), reverse=True, handletextpad=0.1, frameon=True)


def _logarithmic(axes: Axes, which: str) -> None:
    axes.set(**{f"{which}scale": "log", f"{which}label": "KL from the retrain"})
    getattr(axes, f"set_{which}lim")(MIN_KL / 2)
    axis = getattr(axes, f"{which}axis")
    axis.set_major_formatter(lambda value, _: "0" if value < 1.5 * MIN_KL else f"{value:g}")
    axis.set_minor_formatter("")
