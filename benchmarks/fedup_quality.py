"""What does FedUP's filter remove, and what does it cost? Each figure is a mean over seeds, beside retraining.

python benchmarks/fedup_quality.py DATA_FOLDER [--sets mnist cifar10 ag-news] [--seeds 3]
"""

import argparse
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from cases import DATA_SETS, settings_for

import fedunlearn
from fedunlearn.audit.metrics import accuracy
from fedunlearn.cli.train import key_and_value
from fedunlearn.data.sources import open_source
from simulations.scenarios import scenario

EPSILONS = (1.0, 4.0, 8.0)
# For each target, the scenario that it is forgotten in.
TARGETS = {"class": "none", "label-flip": "label-flip", "own-class": "own-class", "rows": "backdoor"}


def measure(target, settings, work, overrides):
    run = fedunlearn.train(out=work / "run", settings=settings | {"scenario.name": TARGETS[target]})
    brief, client = run.folder.brief, run.folder.settings.scenario.client
    source, story = open_source(brief.settings), scenario(brief.settings, brief.data)
    test, label = source.test(brief.data), brief.data.classes[story.label]
    others = test.without((), [story.label]) if target in ("class", "own-class") else test
    lesson = test.take(test.y.numpy() == story.label) if target == "class" else story.probe(test)
    rows = source.holding(client, brief.data).train
    request = {"label": label} if target == "class" else {"client": client}
    request |= {"samples": rows.ids[story.chosen(rows)]} if target == "rows" else {}

    def scores(subject):
        return accuracy(subject.model(), others), accuracy(subject.model(), lesson)

    def copy(name):
        return fedunlearn.Run(shutil.copytree(run.path, work / name))

    results = {"before": scores(run)}
    for epsilon in EPSILONS:
        subject = copy("filtered")
        fedup = brief.settings.fedup.model_validate({"epsilon": epsilon} | overrides)
        subject.folder.amend(brief=brief.model_copy(update={"settings": brief.settings.model_copy(update={"fedup": fedup})}))
        subject.forget(**request, method="fedup")
        results[f"ε = {epsilon:g}"] = scores(subject)
        shutil.rmtree(subject.path)
    reference = fedunlearn.Run(work / "retrained") if (work / "retrained").exists() else copy("retrained")
    reference.forget(**request, method="retrain")
    return results | {"retraining": scores(reference)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", nargs="+", choices=DATA_SETS, default=["mnist", "cifar10", "ag-news"])
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--fedup", action="append", default=[], type=key_and_value, metavar="KEY=VALUE")
    parser.add_argument("--keep", type=Path, help="Keep the trained runs here, and reuse them.")
    arguments = parser.parse_args()
    print("accuracy on the rest / the target's lesson, in percent; then the worst loss of accuracy at ε = 4")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.sets:
            for target in arguments.targets:
                table = defaultdict(list)
                for seed in range(arguments.seeds):
                    work = (arguments.keep or Path(scratch)) / f"{name}-{target}-{seed}"
                    settings = settings_for(name, arguments.data) | {"seed": seed}
                    for column, pair in measure(target, settings, work, dict(arguments.fedup)).items():
                        table[column].append(100 * np.array(pair))
                cells = ["{}: {:.1f} / {:.1f}".format(column, *np.mean(pairs, 0)) for column, pairs in table.items()]
                worst = np.subtract(table["before"], table["ε = 4"])[:, 0].max()
                print(name, target, *cells, f"{worst:.1f}", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
