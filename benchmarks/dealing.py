"""Cases whose clients a partition alone does not give. Each writes MNIST again, with a column for the owner."""

import numpy as np

from fedunlearn.data.partition import dirichlet

LEAVER = 3


def lopsided(settings, folder):
    """The leaver gets 40% of the rows, and the others share the rest as usual."""
    arrays, rng = _mnist(settings)
    owner = np.empty(len(arrays["y_train"]), int)
    for client, part in zip((0, 1, 2, 4, 5, 6, 7, 8, 9), dirichlet(arrays["y_train"], 9, 0.5, rng), strict=True):
        owner[part] = client
    owner[rng.random(len(owner)) < 0.4] = LEAVER
    return _saved(settings, folder, arrays | {"owner": owner})


def by_size(settings, folder, mislabel=False):
    """Images of half the size, with the third largest client as the leaver. It may mislabel a third of its rows."""
    arrays, rng = _mnist(settings)
    y, owner = arrays["y_train"].astype(int), np.empty(len(arrays["y_train"]), int)
    parts = sorted(dirichlet(y, settings["data.clients"], settings["data.alpha"], rng), key=len, reverse=True)
    parts.insert(LEAVER, parts.pop(2))
    for client, part in enumerate(parts):
        owner[part] = client
    small = {
        name: arrays[name].reshape(-1, 14, 2, 14, 2).mean((2, 4), np.float32) / 255 for name in ("x_train", "x_test")
    }
    if mislabel:
        odd = parts[LEAVER][: len(parts[LEAVER]) // 3]
        y[odd], unseen = _wrong(y[odd], rng), _wrong(arrays["y_test"], rng)
        np.savez(folder / "odd.npz", x=small["x_train"][odd], y=y[odd], unseen_x=small["x_test"], unseen_y=unseen)
        settings = settings | {"scenario.name": "none"}
    return _saved(settings, folder, arrays | small | {"y_train": y, "owner": owner})


def converged(settings, folder):
    return by_size(settings, folder, mislabel=True)


DEALT = {"mnist-lopsided": lopsided, "converged": converged, "devices": by_size, "crowd": by_size}


def _mnist(settings):
    with np.load(settings["data.source"]) as data:
        return {name: data[name][: settings["data.limit"]] for name in data.files}, np.random.default_rng(
            settings["seed"]
        )


def _wrong(labels, rng):
    return (labels + rng.integers(1, 10, len(labels))) % 10


def _saved(settings, folder, arrays):
    if not (path := folder / "dealt.npz").exists():
        np.savez(path, **arrays)
    return settings | {"data.source": path, "data.partition": "owner"}
