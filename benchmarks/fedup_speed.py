"""How long does a FedUP request take with 512 features and 100 clients, none of them online?"""

import argparse
import tempfile
from contextlib import nullcontext
from pathlib import Path

from torch import nn

import fedunlearn
from fedunlearn.strategies.backend import NobodyOnline


def model():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 10))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    settings = {"rounds": 2, "data.clients": 100, "data.partition": "iid", "model.name": "fedup_speed:model"}
    settings |= {"fedup.upload": "after-training", "fedup.epsilon": 16, "device": parser.parse_args().device}
    with tempfile.TemporaryDirectory() as scratch:
        fedunlearn.train(out=scratch, settings=settings, home=Path(__file__).parent)
        for target in ({"label": 3}, {"client": "7"}, {"client": "8"}):
            receipt = fedunlearn.Run(scratch, lambda folder: nullcontext(NobodyOnline())).forget(
                **target, method="fedup"
            )
            details = receipt.details
            print(
                f"{receipt.target}: {receipt.seconds} s, filter {details['filter']} on {details['releases']} releases"
            )


if __name__ == "__main__":
    main()
