"""The runs that the PURGE benchmarks share: the paper's sizes, on MNIST."""

import argparse
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import fedunlearn

EXPERIMENT = Path(__file__).parents[1] / "simulations" / "experiments" / "purge-mnist.toml"


def parser(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mnist", type=Path, help="Keras's mnist.npz")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as for `fedunlearn train`")
    parser.add_argument("--held-out", action="store_true", help="distil on a held-out share, not on all the images")
    return parser


@contextmanager
def trained(options, settings, test_rows=None):
    """Without `--held-out`, the transfer set is the 60,000 training images, less their labels."""
    with tempfile.TemporaryDirectory() as scratch:
        mnist = np.load(options.mnist)
        data = {"data.source": options.mnist.resolve(), "data.test": Path(scratch) / "test.npz"}
        np.savez(data["data.test"], x=mnist["x_test"][:test_rows], y=mnist["y_test"][:test_rows])
        if not options.held_out:
            data["purge.transfer"] = Path(scratch) / "transfer.npz"
            np.savez(data["purge.transfer"], x=mnist["x_train"])
        typed = dict(item.split("=", 1) for item in options.set)
        yield fedunlearn.train(EXPERIMENT, out=Path(scratch) / "run", settings=data | settings | typed)
