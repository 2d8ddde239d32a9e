"""Five clinics predict how far diabetes will progress in a year. One records too high a figure, and is forgotten.

    python examples/regression/run.py FOLDER

The records are scikit-learn's diabetes data, and are written to FOLDER first.
"""

import csv
import shutil
import sys
from pathlib import Path

from sklearn.datasets import load_diabetes

import fedunlearn

BIASES = {"north": 0, "south": 0, "east": 0, "west": 0, "harbour": 150}
DIABETES = load_diabetes(scaled=False)


def write_records(folder: Path) -> None:
    folder.mkdir(parents=True)
    for number, (clinic, bias) in enumerate(BIASES.items()):
        with (folder / f"{clinic}.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(["patient", *DIABETES.feature_names, "progression"])
            for row in range(number, 400, len(BIASES)):
                writer.writerow([f"p{row}", *DIABETES.data[row], DIABETES.target[row] + bias])


def main(folder: Path) -> None:
    write_records(folder / "clinics")
    run = fedunlearn.train(shutil.copy(Path(__file__).with_name("experiment.toml"), folder), out=folder / "run")
    new = dict(zip(DIABETES.feature_names, DIABETES.data[400:].T, strict=True))
    print(f"New patients' true mean: {DIABETES.target[400:].mean():.0f}")
    print(f"Predicted with all clinics: {run.predict(new).mean():.0f}")

    run.forget("harbour")
    print(f"Predicted without harbour: {run.predict(new).mean():.0f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
