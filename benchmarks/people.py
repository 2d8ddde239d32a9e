"""What does forgetting a person cost, and how close does it come to retraining?

    python benchmarks/people.py patient|year|many [--hospitals N] [--seeds 3] [--first-seed 11]

`patient`: someone with visits at three hospitals has a rare sign and one label, which the model learns as a backdoor.
`year`: a round a week, with new patients, a new hospital after half a year, and a request in most weeks.
`many`: 1,000 people in one request, against one person who was at the same hospitals.

The noise is the KL divergence of a second retrain, in another batch order, from the first.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits

import fedunlearn
from fedunlearn.core.inference import logits

SETTINGS = {"data.source": "data", "data.subject-column": "patient", "data.test-share": 0, "workers": 1}
SETTINGS |= {"local.lr": 0.1, "local.batch-size": 16, "local.epochs": 2}


class Group:
    """Hospitals whose visits are shifted, noisy copies of scikit-learn's digits. Each sees its own mix of classes."""

    def __init__(self, home, seed):
        digits, self.rng, self.home, self.seed = load_digits(), np.random.default_rng(seed), home, seed
        order = self.rng.permutation(len(digits.target))
        self.x, self.y = (digits.images[order, None] / 16).astype(np.float32), digits.target[order]
        self.test, self.rows, self.mixes = (self.x[1400:], self.y[1400:]), {}, {}
        (home / "data").mkdir(parents=True)

    def admit(self, hospital, people, stamped=False):
        """Add a visit for each entry of `people`."""
        weights = self.mixes.setdefault(hospital, self.rng.dirichlet(np.ones(10)))[self.y[:1400]]
        picked = self.rng.choice(1400, len(people), p=weights / weights.sum())
        x = self.x[picked] + self.rng.normal(0, 0.1, (len(people), 1, 8, 8)).astype(np.float32)
        new = (stamp(x), 0 * picked, people) if stamped else (x, self.y[picked], people)
        self.rows[hospital] = (
            [np.concatenate(p) for p in zip(self.rows[hospital], new, strict=True)] if hospital in self.rows else new
        )
        np.savez(
            self.home / "data" / f"{hospital}.npz", **dict(zip(("x", "y", "patient"), self.rows[hospital], strict=True))
        )

    def train(self, name, rounds, without=(), order=0):
        (self.home / f"{name}.txt").write_text("\n".join(without))
        settings = SETTINGS | {"seed": self.seed, "rounds": rounds, "order-seed": order}
        settings |= {"exclude-subjects": f"{name}.txt"} if without else {}
        return fedunlearn.train(out=self.home / name, settings=settings, home=self.home)

    def rows_of(self, people):
        return np.concatenate([x[np.isin(who, people)] for x, _, who in self.rows.values()])


def stamp(x):
    x = x.copy()
    x[..., :2, :2] = 1
    return x


def gaps(group, people, run, retrain, reordered):
    """Compare a run's model with the retrain: KL on the forgotten rows over the noise, then accuracy and backdoor."""
    (x, y), forgotten = group.test, torch.from_numpy(group.rows_of(people))
    ours, theirs, other = (logits(each.model(), forgotten) for each in (run, retrain, reordered))
    kl, noise = (run.folder.config.task.divergence(outputs, theirs) for outputs in (ours, other))
    accuracy = [100 * (each.predict(x).argmax(1) == y).mean() for each in (run, retrain)]
    backdoor = [100 * (each.predict(stamp(x[y != 0])).argmax(1) == 0).mean() for each in (run, retrain)]
    points = (
        f"accuracy {accuracy[0] - accuracy[1]:+.1f} from {accuracy[1]:.1f}, backdoor {backdoor[0] - backdoor[1]:+.1f}"
    )
    return f"KL {kl / noise:.2f} of the noise, {points}"


def patient(group, hospitals):
    for hospital in range(hospitals):
        group.admit(hospital, [f"{hospital}-{number // 3}" for number in range(150)])
    for hospital in range(3):
        group.admit(hospital, ["patient"] * 4 * hospitals, stamped=True)
    run, references = group.train("run", 30), [group.train(f"without{n}", 30, ["patient"], n) for n in (0, 1)]
    print("  before:", gaps(group, ["patient"], run, *references))
    receipt = run.forget(subject="patient")
    print(f"  after: {gaps(group, ['patient'], run, *references)}; {receipt.guarantee}, work {receipt.client_work:.2f}")


def year(group, hospitals):
    """The retrains must get each week's patients in that week, so who will ask is drawn first."""
    rng, weeks, admitted, asking = group.rng, [], {}, {}
    for week in range(1, 53):
        open_now = hospitals + (week > 26)
        new = [f"{week}-{number}" for number in range(open_now * (40 if week == 1 else 2))]
        weeks.append({person: rng.choice(open_now, rng.choice([1, 1, 1, 2, 3]), replace=False) for person in new})
        admitted |= dict.fromkeys(new, week)
        since = week - rng.choice([1, 2, 4, 13, 52])  # some ask soon after a visit, and some much later
        if week > 1 and rng.random() < 0.8:
            asking[week] = str(
                rng.choice(
                    [p for p, first in admitted.items() if first == max(1, since) and p not in asking.values()] or new
                )
            )
    people, costs = list(asking.values()), []
    for week, patients in enumerate(weeks, 1):
        for hospital in sorted({hospital for own in patients.values() for hospital in own}):
            group.admit(hospital, [person for person, own in patients.items() if hospital in own] * 2)
        run, references = group.train("run", week), [group.train(f"without{n}", week, people, n) for n in (0, 1)]
        if week in asking:
            receipt = run.forget(subject=asking[week])
            costs.append((week - admitted[asking[week]] + 1, receipt.client_rounds, receipt.guarantee == "exact"))
    for name, own in {"up to 3": range(4), "4 to 14": range(4, 15), "over 14": range(15, 53)}.items():
        if some := [cost for cost in costs if cost[0] in own]:
            history, rounds, exact = (statistics.fmean(part) for part in zip(*some, strict=True))
            cost = f"{rounds:.1f} rounds of work, {exact:.0%} exact"
            print(f"  {len(some)} with {name} weeks of history (mean {history:.1f}): {cost}")
    over = sum(rounds > history for history, rounds, _ in costs)
    print(f"  {over} of {len(costs)} cost more than their history. At the end: {gaps(group, people, run, *references)}")


def many(group, hospitals):
    for hospital in range(hospitals):
        group.admit(hospital, ["everywhere", *(f"{hospital}-{number // 2}" for number in range(4000))])
    trained, seconds = group.train("run", 10).path, {}
    crowd = [f"{number % hospitals}-{number // hospitals}" for number in range(1000)]
    for attempt, (name, people) in enumerate([("one", ["everywhere"]), ("many", crowd)] * 3):
        run, started = fedunlearn.Run(shutil.copytree(trained, trained.with_name(str(attempt)))), time.perf_counter()
        assert not run.forget(subject=people).found.nowhere
        seconds.setdefault(name, []).append(time.perf_counter() - started)
    one, thousand = map(statistics.median, seconds.values())
    print(f"  one person {one:.2f} s, 1,000 people {thousand:.2f} s: {thousand / one:.2f} times")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["patient", "year", "many"])
    for option, default in {"--hospitals": 5, "--seeds": 3, "--first-seed": 11}.items():
        parser.add_argument(option, type=int, default=default)
    arguments = parser.parse_args()
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
        print(f"seed {seed}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            globals()[arguments.case](Group(Path(scratch), seed), arguments.hospitals)
