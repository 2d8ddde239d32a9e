"""What does FedUP's filter remove, and what does it cost? Each figure is a mean over seeds, beside retraining.

Cells are accuracy on the rest / the target's lesson, in percent. The last is the worst seed's loss at ε = 4.
"""

import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

import cases
import numpy as np

import fedunlearn
from fedunlearn.core.inference import accuracy
from fedunlearn.data.sources import open_source
from fedunlearn.simulations.audit.retraining import Retrainer
from fedunlearn.simulations.scenarios import scenario

EPSILONS = (1.0, 4.0, 8.0)
SCENARIOS = ("class", "label-flip", "own-class", "rows")


def measure(settings, scratch):
    run = fedunlearn.train(out=scratch / "run", settings=settings | {"log.precision": "none"})
    config = run.folder.config
    source, story = open_source(config.settings), scenario(config.settings, config.data)
    test, target = source.test(config.data), story.target(source)
    rest = test.without((), [story.label]) if "class" in config.settings.scenario.name else test
    models = {"before": run.model()}
    for epsilon in EPSILONS:
        copy = fedunlearn.Run(shutil.copytree(run.path, scratch / str(epsilon)))
        changed = config.settings.model_copy(
            update={"fedup": config.settings.fedup.model_copy(update={"epsilon": epsilon})}
        )
        copy.folder.amend(config=config.model_copy(update={"settings": changed}))  # it has no bearing on training
        copy.forget(target.clients, samples=target.samples, label=target.label, method="fedup")
        models[f"ε = {epsilon:g}"] = copy.model()
    models["retraining"] = Retrainer(run.folder).train([target])
    return {name: (accuracy(model, rest), accuracy(model, story.probe(test))) for name, model in models.items()}


def main():
    parser = cases.parser(__doc__, ["mnist", "cifar10", "ag-news"])
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    arguments = parser.parse_args()
    for case in arguments.cases:
        for name in arguments.scenarios:
            table = defaultdict(list)
            for seed in cases.seeds(arguments):
                with tempfile.TemporaryDirectory() as scratch:
                    settings = cases.settings_for(case, arguments, seed=seed, scenario__name=name)
                    for column, pair in measure(settings, Path(scratch)).items():
                        table[column].append(100 * np.array(pair))
            cells = ["{}: {:.1f} / {:.1f}".format(column, *np.mean(pairs, 0)) for column, pairs in table.items()]
            worst = np.subtract(table["before"], table["ε = 4"])[:, 0].max()
            print(case, name, *cells, f"{worst:.1f}", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
