"""The rivals on their own terms.

`papers` sets PGA and FedEraser up as their papers do on MNIST. `tuning` tries each rival's main setting at three
values, as was done for LMCleaner's strength, on seeds that the results page does not use.
"""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import cases
import numpy as np

import fedunlearn
from fedunlearn.strategies.unlearners.table import UNLEARNERS
from tests.yardstick import Yardstick

GRID = {
    "federaser": ("effort", [0.25, 0.5, 1.0]),
    "not": ("recovery", [1 / 3, 1 / 2, 2 / 3]),
    "pga": ("stop", [2.2, 7.0, 20.0]),
    "fedosd": ("step", [0.1, 0.3, 1.0]),
    "fedquit": ("lr", [1e-3, 3e-3, 1e-2]),
}
# Five equal clients, one of which stamps two thirds of its rows.
PAPER = {"data__clients": 5, "data__partition": "iid", "scenario__share": 0.66, "local__momentum": 0.9}


def attempts(settings, variants):
    """For the trained model, its retrain and each variant: accuracy, backdoor, KL, seconds and rounds."""
    with tempfile.TemporaryDirectory() as scratch:
        run = fedunlearn.train(out=Path(scratch, "run"), settings=settings)
        yardstick = Yardstick(run.folder)
        yield "before", [*vars(yardstick.score(run.model())).values(), 0, 0]
        for number, (name, changes) in enumerate([("retrain", {}), *variants]):
            position, method = next((i, m) for i, m in enumerate(UNLEARNERS) if m.name == name)
            UNLEARNERS[position] = replace(method, **changes) if changes else method
            copy = fedunlearn.Run(shutil.copytree(run.path, Path(scratch, str(number))))
            receipt = copy.forget(settings["scenario.client"], method=name)
            UNLEARNERS[position] = method
            scores = vars(yardstick.score(copy.model())).values()
            yield f"{name} {changes or ''}", [*scores, receipt.seconds, receipt.client_rounds]


def main():
    parser = cases.parser(__doc__, ["mnist"])
    parser.add_argument("study", choices=["papers", "tuning"])
    arguments = parser.parse_args()
    tuning = [(name, {key: value}) for name, (key, values) in GRID.items() for value in values]
    variants, more = (
        ([("pga", {"stop": 2.2}), ("federaser", {})], PAPER | {"local__lr": 0.01})
        if arguments.study == "papers"
        else (tuning, {})
    )
    for case in arguments.cases:
        results = {}
        for seed in cases.seeds(arguments):
            settings = cases.settings_for(case, arguments, seed=100 + seed, scenario__name="backdoor", **more)
            for name, figures in attempts(settings, variants):
                results.setdefault(name, []).append(figures)
        for name, figures in results.items():
            line = "accuracy {:.1%}  backdoor {:.1%}  KL {:.3f}  {:.1f} s  {:.0f} rounds".format(*np.mean(figures, 0))
            print(f"{case}  {name:44}{line}", flush=True)


if __name__ == "__main__":
    main()
