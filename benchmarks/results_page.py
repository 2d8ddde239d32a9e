"""Write docs/results.md: every method, on three data sets and four scenarios. It resumes from `--work`."""

import os
import platform
from pathlib import Path

import cases

import fedunlearn
from fedunlearn.evaluation import tables

SIZES = {
    "mnist": ("MNIST, an MLP", {"data__limit": 5000, "rounds": 18, "local__lr": 0.1}),
    "cifar10": ("CIFAR-10, a small CNN", {"data__limit": 2500, "rounds": 15}),
    "ag-news": ("AG News, a bag of embeddings", {"data__limit": 5000, "rounds": 18}),
}
SCENARIOS = {
    "backdoor": "A backdoor",
    "label-flip": "Flipped labels",
    "own-class": "A class of its own",
    "none": "An ordinary client",
}
SHARED = {"data__clients": 6, "purge__students": 2, "purge__student_epochs": 8, "purge__teacher_epochs": 8}
RIVALS = ("fine-tune", "federaser", "not", "pga", "fedosd", "fedquit")

INTRODUCTION = """# Results

Every method forgets one client of six. Figures are means over {seeds} seeds, ± one standard deviation;
[evaluation.md](evaluation.md) defines them. The runs are small, so the models are far from converged. PURGE trains
its own ensemble, and is measured against its own retrain. This page is written by

```
python benchmarks/results_page.py --data DATA_FOLDER
```

here on {cores} cores ({machine}), one thread for each method. Seconds are wall time, and swing
with any other load; rounds of clients' work do not. At these sizes a sweep takes as long as several rounds.

## LMCleaner against its best rival

For each measure, the rival with the lowest mean. **Bold** marks where LMCleaner loses.
"""


def markdown(table):
    header, *rows = (f"| {' | '.join(row)} |" for row in table)
    return "\n".join([header, "|---" * len(table[0]) + "|", *rows])


def duel(study):
    def mean(method, get):
        values = [get(trial) for trial in study.by_method()[method] if not trial.error]
        return sum(values) / len(values) if values else float("inf")

    for get in (
        lambda trial: trial.findings["kl"].value,
        lambda trial: trial.independent_kl,
        lambda trial: 100 * abs(trial.findings["test_accuracy"].gap),
    ):
        best = min(RIVALS, key=lambda method: mean(method, get))
        ours, theirs = mean("lmcleaner", get), mean(best, get)
        yield f"**{ours:.3f}**" if ours > theirs else f"{ours:.3f}"
        yield f"{theirs:.3f} ({best}, {mean(best, lambda trial: trial.cost.client_rounds):.0f} rounds)"
    yield f"{mean('lmcleaner', lambda trial: trial.cost.client_rounds):.1f}"


def main():
    parser = cases.parser(__doc__, list(SIZES))
    parser.add_argument("--work", type=Path, default="runs/results")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs" / "results.md")
    parser.add_argument("--engine", default="ray")
    arguments = parser.parse_args()
    duels = [["case", "KL", "rival's", "KL, other weights", "rival's", "accuracy gap, points", "rival's", "our rounds"]]
    sections = []
    for case in arguments.cases:
        title, sizes = SIZES[case]
        sections.append(f"## {title}\n\n{sizes['data__limit']} rows and {sizes['rounds']} rounds.")
        for name, heading in SCENARIOS.items():
            settings = cases.settings_for(case, arguments, scenario__name=name, **SHARED | sizes)
            out = arguments.work / f"{case}-{name}"
            study = fedunlearn.compare(out=out, settings=settings, seeds=arguments.seeds, engine=arguments.engine)
            duels.append([f"{case}, {heading.lower()}", *duel(study)])
            held = sum(seed.took_hold for seed in study.seeds)
            sections.append(f"### {heading}\n\nWhat the client taught took hold on {held} of {len(study.seeds)} seeds.")
            sections.append(markdown(tables.summary(study)))
            print(*duels[-1], sep=" | ", flush=True)
    introduction = INTRODUCTION.format(seeds=arguments.seeds, cores=os.cpu_count(), machine=platform.machine())
    arguments.out.write_text("\n".join([introduction, markdown(duels), "", "\n\n".join(sections)]) + "\n")


if __name__ == "__main__":
    main()
