"""Delete one poisoned batch 100 steps later, and print the share of the KL gap to retraining that is closed.

    python benchmarks/steps_forgetting.py --mnist mnist.npz

KL is from the same-seed run without that batch, on the batch's own rows. Times are CPU seconds on one thread.
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy, kl_div

from fedunlearn import LMCleaner

OPTIMIZERS = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, lr=0.1),
    "momentum": lambda parameters: torch.optim.SGD(parameters, lr=0.03, momentum=0.9),
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, lr=1e-3),
}
POISONED, LATER, BATCH = 100, 100, 32


def loss(model, batch):
    return cross_entropy(model(batch[0]), batch[1])


def load(mnist):
    if mnist is None:
        x, y = load_digits(return_X_y=True)
        return torch.tensor(x).float().view(-1, 8, 8) / 16, torch.tensor(y)
    with np.load(mnist) as arrays:
        return torch.tensor(arrays["x_train"]).float() / 255, torch.tensor(arrays["y_train"]).long()


def train(x, y, optimizer, seed, options, *, skip):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Flatten(), nn.Linear(x[0].numel(), 64), getattr(nn, options.activation)(), nn.Linear(64, 10)
    )
    batches = [(x[rows], y[rows]) for rows in torch.randint(len(x), (POISONED + 1 + LATER, BATCH))]
    images, labels = batches[POISONED]
    if options.poison == "backdoor":
        images[:, :3, :3], labels[:] = 1, 0
    else:
        labels.add_(1).remainder_(10)
    optimizer = OPTIMIZERS[optimizer](model.parameters())
    stand_ins = [(x[rows], y[rows]) for rows in torch.randint(len(x), (8, BATCH))]
    cleaner = LMCleaner(model, optimizer, loss, window=LATER + 1, storage=options.storage, stand_ins=stand_ins)
    for step, batch in enumerate(batches):
        if not (skip and step == POISONED):
            cleaner.register_step(None if options.stand_ins else batch)
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
    return cleaner, lambda: model(images).detach().double().log_softmax(1)


def measure(x, y, optimizer, seed, options):
    """Yield each way of deleting, the share of the gap that it closes, and its time."""
    retrained = train(x, y, optimizer, seed, options, skip=True)[1]()
    cleaner, predict = train(x, y, optimizer, seed, options, skip=False)

    def divergence():
        return kl_div(predict(), retrained, log_target=True, reduction="batchmean").item()

    ways = {} if options.stand_ins else {("replay", ""): {"method": "replay"}}
    for mode in options.modes:
        ways |= {(mode, k): {"method": "correct", "mode": mode, "horizon": k} for k in options.horizons}
    gap = divergence()
    request = cleaner.request_delete(batches=[POISONED])
    for way, settings in ways.items():
        started = time.process_time()
        cleaner.apply_correction(cleaner.compute_correction(**settings))
        seconds = time.process_time() - started
        yield way, 1 - divergence() / gap, seconds
        cleaner.rollback()
    request.cancel()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path, help="in Keras's layout; without it, scikit-learn's digits")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--modes", nargs="+", default=["ggn", "exact", "low_rank", "diag"])
    parser.add_argument("--horizons", type=int, nargs="+", default=[0, 10, 30, 100])
    parser.add_argument("--poison", choices=["backdoor", "labels"], default="backdoor")
    parser.add_argument("--activation", choices=["ReLU", "GELU"], default="ReLU")
    parser.add_argument("--storage", default="full")
    parser.add_argument("--stand-ins", action="store_true", help="keep no batch; take curvature from 8 others")
    options = parser.parse_args()
    torch.set_num_threads(1)
    x, y = load(options.mnist)
    closed, times = defaultdict(lambda: defaultdict(list)), defaultdict(list)
    for optimizer in OPTIMIZERS:
        for seed in options.seeds:
            for way, share, seconds in measure(x, y, optimizer, seed, options):
                closed[way][optimizer].append(share)
                times[way].append(seconds)
    print(f"| way | K | {' | '.join(OPTIMIZERS)} | seconds |\n|---|---|---|---|---|---|")
    for way, shares in closed.items():
        cells = " | ".join(f"{fmean(seeds):.1%} ({min(seeds):.1%})" for seeds in shares.values())
        print(f"| `{way[0]}` | {way[1]} | {cells} | {fmean(times[way]):.2f} |")


if __name__ == "__main__":
    main()
