"""Five hospitals predict readmission from their own CSV files. A patient of three of them asks to be forgotten.

    python examples/hospitals/run.py FOLDER

The records are made up, and are written to FOLDER first. They differ as real exports do. The story ends with
FOLDER/certificate.html, for the privacy officer to file.
"""

import csv
import shutil
import sys
from pathlib import Path

import numpy as np

import fedunlearn

HOSPITALS = {"St. Mary's": ",", "Zürich": ";", "Royal": ",", "General": ",", "Lakeside": ","}
WARD_RISK = {"cardiology": 1.5, "surgery": 0.0, "maternity": -2.0}
PATIENT, PATIENT_VISITS = "MRN-480217", {"St. Mary's": 3, "Zürich": 1, "Royal": 2}


def visits(hospital: str, count: int = 400) -> list[dict[str, str]]:
    place, rows = list(HOSPITALS).index(hospital), []
    rng = np.random.default_rng(place)
    for number in range(count):
        age, creatinine, ward = rng.normal(55 + 4 * place, 15), rng.lognormal(0, 0.3), rng.choice([*WARD_RISK])
        risk = (age - 60) / 10 + 4 * (creatinine - 1) + WARD_RISK[ward]
        patient = PATIENT if number < PATIENT_VISITS.get(hospital, 0) else f"MRN-{rng.integers(100_000, 101_000)}"
        rows.append(
            {
                "visit": f"{place}-{number:03}",
                "patient": patient,
                "name": f"Patient {patient[-4:]}",
                "age": f"{age:.0f}",
                "creatinine": f"{creatinine:.2f}" if rng.random() > 0.05 else "",
                "ward": ward,
                "readmitted": "yes" if risk + rng.logistic(0, 0.5) > 0 else "no",
            }
        )
    return rows


def write_records(folder: Path) -> None:
    folder.mkdir(parents=True)
    for hospital, separator in HOSPITALS.items():
        rows = visits(hospital)
        columns = sorted(rows[0]) if hospital == "Royal" else list(rows[0])
        if separator == ";":
            rows = [
                r | {"creatinine": r["creatinine"].replace(".", ","), "patient": r["patient"].lower()} for r in rows
            ]
        with (folder / f"{hospital}.csv").open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.DictWriter(file, columns, delimiter=separator)
            writer.writeheader()
            writer.writerows(rows)


def main(folder: Path) -> None:
    write_records(folder / "records")
    run = fedunlearn.train(shutil.copy(Path(__file__).with_name("experiment.toml"), folder), out=folder / "run")
    run.export(folder / "ward-model.safetensors")

    found = run.locate(subject=PATIENT)
    for hospital, holding in found.clients.items():
        print(f"{hospital} has {holding.rows} of the patient's visits.")
    print(f"{len(found.versions)} versions of the model have learnt from them.")

    receipt = run.forget(subject=PATIENT, reference="DSR-2027-014")
    print(f"Receipt {receipt.id}: {receipt.method}, {receipt.guarantee}, {receipt.seconds:.1f} s")
    for version in run.history().versions:
        for copy in version.copies if version.withdraw else ():
            print(f"Withdraw {copy.place}, a copy of version {version.number}.")
    run.certificate(receipt.id, folder / "certificate.html")
    print(f"The certificate is {folder / 'certificate.html'}. The run verifies: {run.verify().ok}.")

    new = {"age": [81, 29], "creatinine": [1.6, None], "ward": ["cardiology", "maternity"]}
    for age, (_, yes) in zip(new["age"], run.predict(new), strict=True):
        print(f"Aged {age}: readmitted with probability {yes:.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
