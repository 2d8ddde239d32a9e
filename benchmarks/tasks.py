"""Forget a client whose labels are biased, on each task, against retraining: `python benchmarks/tasks.py FOLDER`.

FOLDER holds mnist.npz. "Bias" is how far the model's answers on test rows have moved from the true targets towards the
biased ones, in points. It and the main metric are given before the erasure, after it, and for the retrain. KL is given
before, after, and for a retrain that differs only in batch order, which is the noise.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch.nn.functional as F
from sklearn.datasets import load_diabetes

import fedunlearn
from fedunlearn.core import inference
from fedunlearn.simulations.audit.retraining import Retrainer
from fedunlearn.simulations.audit.splits import EvalSplits
from fedunlearn.system import compute

COMMON = {"data.clients": 6, "data.alpha": 2.0, "scenario.name": "biased", "scenario.share": 1.0, "timeout": 3600}
KL_LIMIT, BIAS_LIMIT, METRIC_LIMIT = 1.5, 2.0, 1.5


def diabetes(folder):
    """A year's progress of the disease, in 442 patients."""
    x, y = load_diabetes(return_X_y=True)
    return x / x.std(0), y


def digit_pairs(folder):
    """Two of MNIST's digits side by side. The labels are the digits that are there."""
    with np.load(folder / "mnist.npz") as mnist:
        x, y = mnist["x_train"][:12_000], mnist["y_train"][:12_000]
    return np.concatenate([x[::2], x[1::2]], 2), np.eye(10, dtype=bool)[y].reshape(-1, 2, 10).any(1)


def strokes(folder):
    """MNIST's digits under noise. Each pixel is background, the edge of a stroke, or its core."""
    with np.load(folder / "mnist.npz") as mnist:
        x = mnist["x_train"][:1200]
    noisy = x / 255 + np.random.default_rng(0).normal(0, 0.2, x.shape)
    return noisy.astype(np.float32), np.digitize(x, [32, 192]).astype(np.uint8)


CASES = {
    "regression": (diabetes, {"local.batch-size": 16}),
    "multi-label": (digit_pairs, {}),
    "segmentation": (strokes, {"local.batch-size": 16, "local.lr": 0.1}),
}


def bias(task, model, rows):
    answers, true, biased = inference.logits(model, rows.x), rows.y, task.biased(rows.y)
    if task.schema.classes:
        answers = task.predictions(answers)
    if not true.is_floating_point():
        true, biased = (F.one_hot(y, task.schema.outputs).movedim(-1, 1) for y in (true, biased))
    return 100 * float(((answers - true) * (biased - true)).sum() / (biased - true).square().sum())


def measure(settings, scratch):
    run = fedunlearn.train(out=scratch / "run", settings=settings)
    before, receipt = run.model(), run.forget("3")
    task, splits = run.folder.config.task, EvalSplits(run.folder, [receipt.target])
    evaluator = splits.evaluator(None)
    retrained, reordered = (Retrainer(run.folder).train([receipt.target], order_seed=n) for n in (0, 1))
    with compute.reproducible(run.folder.settings):
        models = before, run.model(), retrained
        main = [100 * inference.metrics(task, model, splits.test)[task.main_metric] for model in models]
        biases = [bias(task, model, splits.test) for model in models]
        kl = [evaluator.outputs(m).divergence(evaluator.outputs(retrained)) for m in (*models[:2], reordered)]
    gaps = abs(biases[1] - biases[2]), abs(main[1] - main[2])
    met = kl[1] <= KL_LIMIT * kl[2] and gaps[0] <= BIAS_LIMIT and gaps[1] <= METRIC_LIMIT
    cells = (" / ".join(f"{n:{form}}" for n in each) for each, form in ((main, ".1f"), (biases, ".1f"), (kl, ".2g")))
    return [*cells, f"{receipt.client_work:.0%}", "met" if met else "missed"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tasks", nargs="*", default=list(CASES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    print("| task | seed | metric | bias | KL | work | limits |")
    for name in options.tasks:
        make, changes = CASES[name]
        x, y = make(options.folder)
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as scratch:
                np.savez(source := Path(scratch, "data.npz"), x=x, y=y)
                row = measure(COMMON | changes | {"task": name, "seed": seed, "data.source": source}, Path(scratch))
            print("|", " | ".join([name, str(seed), *row]), "|", flush=True)
