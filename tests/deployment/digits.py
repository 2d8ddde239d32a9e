"""Sites' files, one of which may hold a backdoor: a stamp in the corner that means 0."""

import numpy as np
import torch
from sklearn.datasets import load_digits

LOCAL = {"local.lr": 0.1, "local.batch-size": 16, "local.epochs": 2, "data.test-share": 0.1}


def deal(folder, sites, backdoor=None, seed=0):
    """Write each site's share of the digits, and return the rest, as test rows."""
    digits = load_digits()
    order = np.random.default_rng(seed).permutation(len(digits.target))
    x, y = (digits.images[order, None] / 16).astype(np.float32), digits.target[order]
    folder.mkdir()
    for site, rows in zip(sites, np.array_split(np.arange(1400), len(sites)), strict=True):
        if site == backdoor:
            x[rows[::2], :, :2, :2], y[rows[::2]] = 1, 0
        np.savez(folder / f"{site}.npz", x=x[rows], y=y[rows], id=[f"row{row}" for row in rows])
    return x[1400:], y[1400:]


def accuracy(model, x, y):
    return float((model(torch.from_numpy(x)).argmax(1).numpy() == y).mean())


def backdoor_success(model, x, y):
    stamped = x[y != 0].copy()
    stamped[..., :2, :2] = 1
    return accuracy(model, stamped, 0)
