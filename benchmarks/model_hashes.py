"""Prints a model hash for every strategy and method: python benchmarks/model_hashes.py

A change that must not alter results gives the same lines before and after, on one machine.
"""

import shutil
import tempfile
from pathlib import Path

import fedunlearn

SMALL = {"rounds": 14, "data.clients": 12, "data.limit": 900, "local.lr": 0.1, "local.batch-size": 16}
PURGE = {
    "strategy": "purge",
    "purge.students": 3,
    "purge.slices": 2,
    "purge.teacher-epochs": 3,
    "purge.student-epochs": 3,
}
ADAMW, WINDOW = {"local.optimizer": "adamw", "local.lr": 0.003}, {"log.window": 4, "log.precision": "float32"}
RULES = ("fedavgm", "fedadam", "fedprox", "fedmedian", "fedtrimmedavg")
RIVALS = ("none", "fine-tune", "federaser", "not", "pga", "fedosd", "fedquit")
CLIENT, CLASS = {"client": "3"}, {"label": 7}
USUAL = [CLIENT, CLIENT | {"method": "retrain"}, CLIENT | {"replay": 0}, CLASS]
ROWS = {"client": "north", "samples": [f"P{number:03}" for number in range(0, 80, 4)]}

# A run's name, its settings, and the requests that copies of it are given.
CASES = [
    (
        "fedavg",
        SMALL | {"lmcleaner.rows": "digits"},
        [
            *USUAL,
            *(CLIENT | {"method": method} for method in ("fedup", *RIVALS)),
            *(CLIENT | {"curvature": mode} for mode in ("secant", "ggn", "diag", "low_rank", "exact")),
            CLIENT | {"effort": 0.3, "hold": True},
            CLASS | {"method": "retrain"},
        ],
    ),
    *((rule, SMALL | {"strategy": rule}, USUAL) for rule in RULES),
    ("cnn, sampled", SMALL | ADAMW | {"model.name": "cnn", "fraction": 0.7}, USUAL),
    ("window", SMALL | WINDOW | {"exclude": "1,2", "exclude-classes": "0"}, [CLIENT]),
    ("purge", SMALL | PURGE, [CLIENT, CLASS, CLIENT | {"method": "retrain"}]),
    ("purge, cnn", SMALL | PURGE | {"model.name": "cnn", "purge.teacher-models": "mlp, 3=lenet"}, [CLIENT]),
    ("project", {}, [{"client": "north"}, ROWS, ROWS | {"method": "fedup"}, ROWS | {"method": "retrain"}]),
    ("project, purge", PURGE | {"purge.transfer": "data/../rows.csv"}, [ROWS, {"transfer_rows": ["P001", "P005"]}]),
]  # fmt: skip

if __name__ == "__main__":
    from fedunlearn.cli.template import write_project

    with tempfile.TemporaryDirectory() as scratch:
        write_project(project := Path(scratch, "files"))
        shutil.copy(project / "data/east.csv", project / "rows.csv")
        for name, settings, requests in CASES:
            experiment = project / "experiment.toml" if name.startswith("project") else None
            run = fedunlearn.train(experiment, out=Path(scratch, name), settings=settings)
            print(run.model_sha256, name, run.status().accuracy, flush=True)
            for request in requests:
                with tempfile.TemporaryDirectory(dir=scratch) as copy:
                    receipt = fedunlearn.Run(shutil.copytree(run.path, copy, dirs_exist_ok=True)).forget(**request)
                details = dict(sorted(receipt.details.items()))
                print(receipt.model_after, name, receipt.method, receipt.guarantee, receipt.client_work, details)
