"""What does private training cost, and does an erasure still work under it? Each line is one seed.

Cells are accuracy / backdoor in percent, and KL from the retrain on the forgotten rows. A second retrain draws other
noise, so its KL is what any result is measured against. Epsilon is the highest among the retained clients.
"""

import shutil
import tempfile
from pathlib import Path

import cases

import fedunlearn
from tests.yardstick import Yardstick

PRIVATE = {"data.clients": 8, "data.partition": "iid", "rounds": 15, "local.epochs": 1, "local.batch-size": 128}
PRIVATE |= {"privacy.noise": 1.5, "local.lr": 1.0, "scenario.name": "backdoor", "scenario.share": 0.5, "workers": 1}
REQUESTS = {
    "second retrain": {"method": "retrain"},
    "default": {},
    "effort 0.4": {"effort": 0.4},
    "log alone": {"replay": 0},
}


def epsilon(run):
    return f"ε {max(run.status().details['epsilon_spent'].values()):.2f}"


def measure(settings, scratch):
    run = fedunlearn.train(out=scratch / "run", settings=settings)
    yardstick = Yardstick(run.folder)

    def cell(model):
        scores = yardstick.score(model)
        return f"{100 * scores.accuracy:.1f} / {100 * scores.backdoor:.1f}, KL {scores.kl:.3f}"

    yield f"before: {cell(run.model())}, {epsilon(run)}"
    yield f"retrain: {cell(yardstick.reference)}"
    for name, options in REQUESTS.items():
        copy = fedunlearn.Run(shutil.copytree(run.path, scratch / name))
        receipt = copy.forget(run.folder.settings.scenario.client, **options)
        yield f"{name}: {cell(copy.model())}, {epsilon(copy)}, work {receipt.client_work:.2f}"


def main():
    arguments = cases.parser(__doc__, ["mnist"]).parse_args()
    for case in arguments.cases:
        for seed in cases.seeds(arguments):
            settings = cases.settings_for(case, arguments, seed=seed, **PRIVATE)
            with tempfile.TemporaryDirectory() as scratch:
                print(case, seed, *measure(settings, Path(scratch)), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
