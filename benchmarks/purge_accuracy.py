"""PURGE's accuracy beside the baseline in which every teacher labels everything.

    python benchmarks/purge_accuracy.py mnist.npz [--students 8 16 32] [--splits iid 0.5 0.1] [--seeds 0 1 2]

A split is `iid` or a Dirichlet alpha. `plain` is PURGE without the corrections for skewed clients.
"""

import itertools

from purge_setup import parser, trained

VARIANTS = {
    "purge": {},
    "every-teacher": {"purge.labels": "every-teacher"},
    "one-teacher": {"purge.labels": "one-teacher"},
    "plain": {"purge.corrections": False},
}


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--students", type=int, nargs="+", default=[8, 16, 32])
    arguments.add_argument("--splits", nargs="+", default=["iid"])
    arguments.add_argument("--seeds", type=int, nargs="+", default=[0])
    arguments.add_argument("--variants", nargs="+", choices=VARIANTS, default=["purge", "every-teacher"])
    options = arguments.parse_args()
    for split, students, seed in itertools.product(options.splits, options.students, options.seeds):
        settings = {"purge.students": students, "seed": seed}
        settings |= {} if split == "iid" else {"data.partition": "dirichlet", "data.alpha": split}
        scores = []
        for variant in options.variants:
            with trained(options, settings | VARIANTS[variant]) as run:
                scores.append(f"{variant} {run.status().accuracy:.2%}")
        print(f"{split}, {students} students, seed {seed}: {', '.join(scores)}", flush=True)


if __name__ == "__main__":
    main()
