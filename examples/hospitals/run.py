"""Four hospitals predict readmission from their own CSV files. One patient and one hospital are then forgotten.

    python examples/hospitals/run.py FOLDER

The records are made up, and are written to FOLDER first. They differ as real exports do.
"""

import csv
import shutil
import sys
from pathlib import Path

import numpy as np

import fedunlearn

HOSPITALS = {"St. Mary's": ",", "Zürich": ";", "Royal": ",", "General": ","}
WARD_RISK = {"cardiology": 1.5, "surgery": 0.0, "maternity": -2.0}


def patients(hospital: int, count: int = 400) -> list[dict[str, str]]:
    rng, rows = np.random.default_rng(hospital), []
    for number in range(count):
        age, creatinine, ward = rng.normal(55 + 4 * hospital, 15), rng.lognormal(0, 0.3), rng.choice([*WARD_RISK])
        risk = (age - 60) / 10 + 4 * (creatinine - 1) + WARD_RISK[ward]
        rows.append(
            {
                "patient": f"{hospital}-{number:03}",
                "name": f"Patient {number}",
                "age": f"{age:.0f}",
                "creatinine": f"{creatinine:.2f}" if rng.random() > 0.05 else "",
                "ward": ward,
                "readmitted": "yes" if risk + rng.logistic(0, 0.5) > 0 else "no",
            }
        )
    return rows


def write_records(folder: Path) -> None:
    folder.mkdir(parents=True)
    for number, (hospital, separator) in enumerate(HOSPITALS.items()):
        rows = patients(number)
        columns = sorted(rows[0]) if hospital == "Royal" else list(rows[0])
        if separator == ";":
            rows = [row | {"creatinine": row["creatinine"].replace(".", ",")} for row in rows]
        with (folder / f"{hospital}.csv").open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.DictWriter(file, columns, delimiter=separator)
            writer.writeheader()
            writer.writerows(rows)


def main(folder: Path) -> None:
    write_records(folder / "records")
    run = fedunlearn.train(shutil.copy(Path(__file__).with_name("experiment.toml"), folder), out=folder / "run")

    for receipt in (run.forget("Royal", samples=["2-017"]), run.forget("St. Mary's")):
        print(f"Receipt {receipt.id}: {receipt.method}, {receipt.guarantee}, {receipt.seconds:.1f} s")

    new = {"age": [81, 29], "creatinine": [1.6, None], "ward": ["cardiology", "maternity"]}
    for age, (_, yes) in zip(new["age"], run.predict(new), strict=True):
        print(f"Aged {age}: readmitted with probability {yes:.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
