"""How close does LMCleaner come to retraining? One client plants a backdoor and is forgotten.

Accuracy and backdoor are gaps to the retrain, in points. The noise is a second retrain, in another batch order.
"""

import shutil
import tempfile
from pathlib import Path

import cases
import numpy as np
from scipy.stats import spearmanr

import fedunlearn
from fedunlearn.data.partition import dirichlet
from fedunlearn.data.sources import open_source
from simulations.scenarios import BackdooredRows
from simulations.studies.panel import TOOK_HOLD
from tests.yardstick import Yardstick


def lopsided(settings, scratch):
    """The scenario's client gets 40% of the rows, and the others share the rest as usual."""
    rng, rows = np.random.default_rng(settings["seed"]), settings["data.limit"]
    with np.load(settings["data.source"]) as data:
        arrays = {name: data[name][:rows] for name in data.files}
    owner = np.empty(rows, int)
    for client, part in zip((0, 1, 2, 4, 5, 6, 7, 8, 9), dirichlet(arrays["y_train"], 9, 0.5, rng), strict=True):
        owner[part] = client
    owner[rng.random(rows) < 0.4] = 3
    np.savez(scratch / "lopsided.npz", owner=owner, **arrays)
    return settings | {"data.source": scratch / "lopsided.npz", "data.partition": "owner"}


def misses(after, before, retrained, noise):
    limits = {
        "accuracy": abs(after.accuracy - retrained.accuracy) <= 0.015,
        "backdoor": abs(after.backdoor - retrained.backdoor) <= max(0.03, abs(noise.backdoor - retrained.backdoor)),
        "KL": after.kl <= max(1.5 * noise.kl, 0.03 * before.kl),
    }
    return [name for name, met in limits.items() if not met]


def measure(name, settings, arguments, scratch):
    """Yields, for each erasure, how it was judged, the estimated gap and the true one."""
    run = fedunlearn.train(out=scratch / "run", settings=settings)
    brief, clients = run.folder.brief, [settings["scenario.client"], *arguments.then]
    rows = (
        BackdooredRows(brief.settings, brief.data).target(open_source(brief.settings)).samples if arguments.rows else ()
    )
    yardstick = Yardstick(run.folder, rows, arguments.then)
    before, retrained, noise = yardstick.score(run.model()), yardstick.score(yardstick.reference), yardstick.noise()

    def gaps(scores):
        return (
            f"accuracy {100 * (scores.accuracy - retrained.accuracy):+.1f}"
            f"  backdoor {100 * (scores.backdoor - retrained.backdoor):+.1f}"
            f"  KL {scores.kl:.4f}  gap closed {1 - scores.kl / before.kl:.1%}"
        )

    held = "" if before.backdoor >= retrained.backdoor + TOOK_HOLD else " (it did not take hold)"
    print(
        f"{name}: backdoor {before.backdoor:.1%}{held}; retraining gives {retrained.backdoor:.1%} "
        f"at accuracy {retrained.accuracy:.1%}, in {yardstick.seconds:.1f} s\n  noise     {gaps(noise)}"
    )
    ways = {"default ": (clients, None), "replay 0": (clients, 0)}
    for way, (requests, replay) in (ways | ({"together": ([clients], None)} if arguments.then else {})).items():
        copy = fedunlearn.Run(shutil.copytree(run.path, scratch / way))
        receipts = [copy.forget(request, samples=rows or None, replay=replay) for request in requests]
        after, details = yardstick.score(copy.model()), receipts[-1].details
        print(
            f"  {way}  {gaps(after)}  rounds {'+'.join(str(r.client_rounds) for r in receipts)}"
            f"  {sum(r.seconds for r in receipts):.2f} s  {details.get('quality', 'exact')}"
            f" {details.get('gap_left', 0):.2%}"
            f"  misses: {', '.join(misses(after, before, retrained, noise)) or 'none'}",
            flush=True,
        )
        if "gap_left" in details and len(requests) == 1:
            yield details["judged_by"], details["gap_left"], after.kl / before.kl


def main():
    parser = cases.parser(__doc__, ["digits"])
    parser.add_argument("--rows", action="store_true", help="Forget only the stamped rows.")
    parser.add_argument("--then", nargs="+", default=[], metavar="CLIENT", help="More clients to forget, in turn.")
    arguments, estimates = parser.parse_args(), {}
    for case in arguments.cases:
        for seed in cases.seeds(arguments):
            with tempfile.TemporaryDirectory() as scratch:
                settings = cases.settings_for(case, arguments, seed=seed, scenario__name="backdoor")
                settings = lopsided(settings, Path(scratch)) if case == "mnist-lopsided" else settings
                for basis, *pair in measure(f"{case}, seed {seed}", settings, arguments, Path(scratch)):
                    estimates.setdefault(basis, []).append(pair)
    for basis, pairs in estimates.items():
        if len(pairs) > 2:
            print(f"judged by {basis}: rank correlation with the true gap {spearmanr(pairs)[0]:.2f}, of {len(pairs)}")


if __name__ == "__main__":
    main()
