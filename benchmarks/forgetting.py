"""How close does erasure come to retraining? One client plants a backdoor and is forgotten.

python benchmarks/forgetting.py digits --seeds 10
python benchmarks/forgetting.py mnist-mlp mnist-cnn --seeds 3 --mnist mnist.npz
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import fedunlearn
from fedunlearn.cli.train import key_and_value
from simulations.comparison import Yardstick
from simulations.demo import EXPERIMENT, TOOK_HOLD

MNIST = {"local.epochs": 1, "local.batch-size": 32, "local.lr": 0.05}
CASES = {
    "digits": {},
    "mnist-mlp": MNIST,
    "mnist-cnn": MNIST | {"model.name": "cnn", "local.momentum": 0.9, "local.lr": 0.01},
}


def measure(name, settings, scratch):
    run = fedunlearn.train(EXPERIMENT, out=scratch / "run", settings=settings)
    yardstick = Yardstick(run.folder.brief)
    before, retrained = yardstick.score(run.model()), yardstick.score(yardstick.reference)
    print(f"{name}: backdoor {before.backdoor:.1%} before; retraining gives {retrained}, in {yardstick.seconds:.1f} s")
    if before.backdoor < retrained.backdoor + TOOK_HOLD:
        print("  the backdoor did not take hold")
    for replay in (None, 0):
        copy = fedunlearn.Run(shutil.copytree(run.path, scratch / f"replay-{replay}"))
        receipt = copy.forget(run.folder.settings.scenario.client, replay=replay)
        after = yardstick.score(copy.model())
        print(
            f"  {'default ' if replay is None else 'replay 0'}"
            f"  accuracy {100 * (after.accuracy - retrained.accuracy):+.1f}"
            f"  backdoor {100 * (after.backdoor - retrained.backdoor):+.1f}"
            f"  KL gap closed {1 - after.kl / before.kl:.1%}  rounds {receipt.client_rounds}  {receipt.seconds:.2f} s",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--mnist", type=Path, default="mnist.npz")
    parser.add_argument("--set", action="append", default=[], type=key_and_value, metavar="KEY=VALUE")
    arguments = parser.parse_args()
    for case in arguments.cases:
        source = {"data.source": arguments.mnist.resolve()} if case.startswith("mnist") else {}
        for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
            with tempfile.TemporaryDirectory() as scratch:
                settings = CASES[case] | source | {"seed": seed} | dict(arguments.set)
                measure(f"{case}, seed {seed}", settings, Path(scratch))


if __name__ == "__main__":
    main()
