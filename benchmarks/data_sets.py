"""Train, forget client "3" and predict, on public data sets: `python benchmarks/data_sets.py FOLDER [CASE...]`.

FOLDER holds mnist.npz, cifar10-18k and ag-news-7600.csv. Accuracy is that of `predict`, on the test rows.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

import fedunlearn
from fedunlearn.data.sources import open_source

EXPERIMENTS = Path(__file__).parents[1] / "simulations" / "experiments"
CASES = {
    "mnist": ("mnist.npz", None, {"rounds": 10}),
    "fashion-mnist": ("/usr/share/datasets/fashion-mnist", None, {"rounds": 10}),
    "cifar10": ("cifar10-18k", EXPERIMENTS / "cifar10.toml", {}),
    "ag-news": ("ag-news-7600.csv", EXPERIMENTS / "ag-news.toml", {}),
    "minilm": ("ag-news-7600.csv", Path(__file__).parents[1] / "examples" / "text" / "experiment.toml", {}),
}


def accuracy(run: fedunlearn.Run) -> float:
    config = run.folder.config
    test = open_source(config.settings).test(config.data)
    return float(np.mean(run.predict(test.x.numpy()).argmax(1) == test.y.numpy()))


def measure(folder: Path, case: str, seed: int, scratch: Path) -> list[float]:
    source, experiment, changes = CASES[case]
    settings, started = changes | {"data.source": folder / source, "seed": seed, "timeout": 3600}, time.process_time()
    run = fedunlearn.train(experiment, out=scratch / "run", settings=settings)
    seconds, before = time.process_time() - started, accuracy(run)
    run.forget("3")
    retrained = fedunlearn.train(experiment, out=scratch / "retrained", settings=settings | {"exclude": "3"})
    return [before, accuracy(run), accuracy(retrained), seconds]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print(f"{'':16}{'seed':>5}{'trained':>10}{'forgotten':>10}{'retrained':>10}{'CPU s':>8}")
    for case in options.cases:
        for seed in range(options.seeds):
            with tempfile.TemporaryDirectory() as scratch:
                *scores, seconds = measure(options.folder.absolute(), case, seed, Path(scratch))
            print(f"{case:16}{seed:5}{''.join(f'{score:10.1%}' for score in scores)}{seconds:8.0f}", flush=True)
