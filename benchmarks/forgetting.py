"""How close does LMCleaner come to retraining? One client plants a backdoor and is forgotten.

Accuracy and backdoor are gaps to the retrain, in points.
"""

import shutil
import tempfile
from pathlib import Path

import cases

import fedunlearn
from fedunlearn.data.sources import open_source
from simulations.scenarios import BackdooredRows
from simulations.studies.panel import TOOK_HOLD
from simulations.studies.yardstick import Yardstick


def measure(name, settings, arguments, scratch):
    run = fedunlearn.train(out=scratch / "run", settings=settings)
    brief = run.folder.brief
    rows = (
        BackdooredRows(brief.settings, brief.data).target(open_source(brief.settings)).samples if arguments.rows else ()
    )
    yardstick = Yardstick(run.folder, rows, arguments.then)
    before, retrained = yardstick.score(run.model()), yardstick.score(yardstick.reference)
    held = "" if before.backdoor >= retrained.backdoor + TOOK_HOLD else " (it did not take hold)"
    print(
        f"{name}: backdoor {before.backdoor:.1%}{held}; retraining gives {retrained.backdoor:.1%} "
        f"at accuracy {retrained.accuracy:.1%}, in {yardstick.seconds:.1f} s"
    )
    for replay in (None, 0):
        copy = fedunlearn.Run(shutil.copytree(run.path, scratch / f"replay-{replay}"))
        receipts = [copy.forget(brief.settings.scenario.client, samples=rows or None, replay=replay)]
        receipts += [copy.forget(client, replay=replay) for client in arguments.then]
        after = yardstick.score(copy.model())
        print(
            f"  {'default ' if replay is None else 'replay 0'}"
            f"  accuracy {100 * (after.accuracy - retrained.accuracy):+.1f}"
            f"  backdoor {100 * (after.backdoor - retrained.backdoor):+.1f}"
            f"  KL gap closed {1 - after.kl / before.kl:.1%}"
            f"  rounds {'+'.join(str(r.client_rounds) for r in receipts)}  {sum(r.seconds for r in receipts):.2f} s",
            flush=True,
        )


def main():
    parser = cases.parser(__doc__, ["digits"])
    parser.add_argument("--rows", action="store_true", help="Forget only the stamped rows.")
    parser.add_argument("--then", nargs="+", default=[], metavar="CLIENT", help="More clients to forget, in turn.")
    arguments = parser.parse_args()
    for case in arguments.cases:
        for seed in cases.seeds(arguments):
            with tempfile.TemporaryDirectory() as scratch:
                settings = cases.settings_for(case, arguments, seed=seed, scenario__name="backdoor")
                measure(f"{case}, seed {seed}", settings, arguments, Path(scratch))


if __name__ == "__main__":
    main()
