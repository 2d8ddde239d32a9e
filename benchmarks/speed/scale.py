"""A million clients against a thousand, and 1,000 clients a round of a million parameters."""

import shutil

import numpy as np
from workloads import flags, mnist_settings, stored_pace, watched

from fedunlearn.strategies.sampling import pick

ROWS = 4
"""For each of the many clients. They are digits at half of MNIST's size, so that a million fit in memory."""
WIDE = """from torch import nn
def make(): return nn.Sequential(nn.Flatten(), nn.Linear(784, 1260), nn.ReLU(), nn.Linear(1260, 10))
"""


def rosters(mnist, scratch):
    with np.load(mnist) as file:
        x, y = file["x_train"][:, ::2, ::2], file["y_train"]
    for clients in (1000, 1_000_000):
        rows, out = np.arange(ROWS * clients) % len(y), scratch / "run"
        np.savez(source := scratch / "rows.npz", x_train=x[rows], y_train=y[rows], x_test=x[:999], y_test=y[:999])
        seconds, memory = watched("train", "--out", out, *flags(mnist_settings(source, "lenet", clients, 100, 100)))
        print(
            f"{clients:,} clients, 100 a round: {stored_pace(out):.3f} s a round, {seconds:.0f} s for 100 rounds, in "
            f"{max(memory) / 1e9:.2f} GB; status {watched('status', out)[0]:.2f} s; "
            f"forget {watched('forget', out, '--client', picked_early(clients))[0]:.1f} s",
            flush=True,
        )
        shutil.rmtree(out)


def picked_early(clients):
    return pick(tuple(map(str, range(clients))), 100 / clients, 0, 1)[0]


def cohort(mnist, scratch):
    (experiment := scratch / "experiment.toml").touch()
    (scratch / "wide.py").write_text(WIDE)
    settings, out = mnist_settings(mnist, "wide:make", 1000, 1000, 4) | {"data.limit": 10_000}, scratch / "run"
    for step in (["train", experiment, "--out", out, *flags(settings)], ["forget", out, "--client", "3"]):
        seconds, memory = watched(*step)
        print(
            f"1,000 clients a round, {step[0]}: {seconds:.0f} s, and {max(memory) / 1e9:.2f} GB at the server",
            flush=True,
        )


def measure(mnist, scratch):
    rosters(mnist, scratch)
    cohort(mnist, scratch)
