"""How close does LMCleaner come to retraining? One client plants a backdoor, or memorises rows, and is forgotten.

Accuracy and what it taught are gaps to the retrain, in points. The noise is a second retrain, in another batch order.
"sampled" trains from the start on one client a round, or on as many as the erasure's work pays for, with no log.
"""

import json
import shutil
import statistics
import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import cases
import numpy as np
import torch
from dealing import DEALT

import fedunlearn
from fedunlearn.core.inference import logits
from fedunlearn.core.trajectory import TrainState
from fedunlearn.data.sources import open_source
from fedunlearn.evaluation.attacks import membership
from fedunlearn.simulations.scenarios import BackdooredRows
from fedunlearn.strategies.unlearners.table import UNLEARNERS
from tests.yardstick import Yardstick

WAYS = {"default": {}, "sampled": {"method": "sampled"}, "log": {"replay": 0}, "retrain": {"method": "retrain"}}


@dataclass
class Sampled(fedunlearn.Rival):
    name = "sampled"
    work: float = 0.0

    def forget(self, lab):
        point, owed, gone = TrainState(lab.log.checkpoint(0).weights), defaultdict(float), lab.target.whole_clients
        for number in range(1, lab.log.rounds + 1):
            rows = {client: stats.rows for client, stats in lab.log.cohort(number).items() if client not in gone}
            count = len(rows) if number == lab.log.rounds else max(1, int(self.work * len(rows)))
            for client, own in rows.items():
                owed[client] += count * own / sum(rows.values())
            asked = sorted(rows, key=owed.get, reverse=True)[:count]
            owed |= {client: owed[client] - 1 for client in asked}
            point = lab.among(asked, point, number).end
        return point.weights


def scorer(yardstick, folder):
    """Where the leaver memorised mislabelled rows, what it taught is the AUC of telling them from unseen ones."""
    if not (folder / "odd.npz").exists():
        return yardstick.score
    odd = {name: torch.from_numpy(array) for name, array in np.load(folder / "odd.npz").items()}

    def score(model):
        sides = (yardstick.task.fit(logits(model, odd[f"{side}x"]), odd[f"{side}y"].long()) for side in ("", "unseen_"))
        return replace(yardstick.score(model), backdoor=membership(*sides)[0])

    return score


def measure(case, seed, arguments, folder):
    """Yields the figures of each way to erase."""
    settings = cases.settings_for(case, arguments, seed=seed, scenario__name="backdoor")
    run = fedunlearn.train(out=folder / "run", settings=DEALT.get(case, lambda same, _: same)(settings, folder))
    config, clients = run.folder.config, [settings["scenario.client"], *arguments.then]
    rows = (
        BackdooredRows(config.settings, config.data).target(open_source(config.settings)).samples
        if arguments.rows
        else ()
    )
    yardstick = Yardstick(run.folder, rows, arguments.then, kept=folder / f"references-{len(rows)}-{len(clients)}")
    score = scorer(yardstick, folder)
    retrained = score(yardstick.reference)

    def gaps(model):
        found = score(model)
        points = {"accuracy": found.accuracy - retrained.accuracy, "taught": found.backdoor - retrained.backdoor}
        return {name: round(100 * gap, 2) for name, gap in points.items()} | {"kl": found.kl}

    shared = {"case": case, "seed": seed, "before": gaps(run.model()), "noise": gaps(yardstick.reordered)}
    ways = {way: (clients, WAYS[way]) for way in arguments.ways} | (
        {"together": ([clients], {})} if arguments.then else {}
    )
    for way, (requests, options) in ways.items():
        with tempfile.TemporaryDirectory() as scratch:
            copy = fedunlearn.Run(shutil.copytree(run.path, Path(scratch, "run")))
            receipts = [copy.forget(request, samples=rows or None, **options) for request in requests]
            work = statistics.fmean(getattr(receipt, "client_work", None) or 0 for receipt in receipts)
            UNLEARNERS[-1].work = work if way == "default" else UNLEARNERS[-1].work
            cost = {"work": work, "seconds": sum(receipt.seconds for receipt in receipts)}
            yield shared | {"way": way, "details": receipts[-1].details} | cost | gaps(copy.model())


def misses(found):
    noise = found["noise"]
    limits = {
        "KL": found["kl"] <= 1.5 * noise["kl"],
        "accuracy": abs(found["accuracy"]) <= max(1.5, abs(noise["accuracy"])),
        "taught": abs(found["taught"]) <= max(3 if found["case"] == "converged" else 2, abs(noise["taught"])),
    }
    return [name for name, met in limits.items() if not met]


def show(found):
    noise, details = found["noise"], found["details"]
    seen = {name: details[name] for name in ("estimated_kl", "agreement", "loss_ratio", "guessed") if name in details}
    print(
        f"{found['case']:20}{found['seed']:3} {found['way']:9}KL {found['kl']:.4f} ({found['kl'] / noise['kl']:.2f} of"
        f" the noise)  accuracy {found['accuracy']:+.1f} ({noise['accuracy']:+.1f})  taught {found['taught']:+.1f}"
        f" ({noise['taught']:+.1f}, before {found['before']['taught']:+.1f})  work {found['work']:.1%}"
        f"  {found['seconds']:.2f} s  {seen}  misses: {', '.join(misses(found)) or 'none'}",
        flush=True,
    )


def summarise(results):
    ours = {(found["case"], found["seed"]): found for found in results if found["way"] == "default"}
    for name in ("KL", "accuracy", "taught") if ours else ():
        print(f"{name} is within its limit in {sum(name not in misses(f) for f in ours.values())} of {len(ours)} runs")
    if errors := [f["kl"] / f["details"]["estimated_kl"] for f in ours.values() if f["details"].get("estimated_kl")]:
        print(f"the estimate is within a factor of 3 in {sum(1 / 3 <= e <= 3 for e in errors)} of {len(errors)} runs")
    for way in {found["way"] for found in results} - {"default", "retrain"} if ours else ():
        ratios = [ours[f["case"], f["seed"]]["kl"] / f["kl"] for f in results if f["way"] == way]
        print(f"the median of our KL over that of {way} is {statistics.median(ratios):.2f}")


def main():
    parser = cases.parser(__doc__, ["digits"])
    parser.add_argument("--rows", action="store_true", help="Forget only the stamped rows.")
    parser.add_argument("--then", nargs="+", default=[], metavar="CLIENT", help="More clients to forget, in turn.")
    parser.add_argument("--ways", nargs="*", choices=WAYS, default=["default", "sampled", "log"])
    parser.add_argument("--keep", type=Path, help="A folder that keeps the runs, their retrains and results.jsonl.")
    arguments, results = parser.parse_args(), []
    UNLEARNERS.append(Sampled())
    for case in arguments.cases:
        for seed in cases.seeds(arguments):
            with tempfile.TemporaryDirectory() as scratch:
                home = arguments.keep or Path(scratch)
                (folder := home.resolve() / f"{case}-{seed}").mkdir(parents=True, exist_ok=True)
                for found in measure(case, seed, arguments, folder):
                    show(found)
                    results.append(found)
                    with (home / "results.jsonl").open("a") as file:
                        print(json.dumps(found), file=file)
    summarise(results)


if __name__ == "__main__":
    main()
