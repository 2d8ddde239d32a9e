"""Hospitals whose patients have several visits. One patient has been to three of them."""

import numpy as np

from tests.hospitals import Hospitals, patients

PATIENT, VISITS = "MRN-480217", {"a": 3, "c": 1, "d": 2}
"""At seed 0 this patient is not held out."""


def visits(name, count=40, who=None, **more):
    """Rows as `patients` gives them, with whom each is about at the end. Most people have two visits."""
    return [[*row, who or f"{name}-person{number // 2}"] for number, row in enumerate(patients(name, count, **more))]


def with_the_patient(names="abcde", said="first"):
    """Every hospital's rows. `said` decides what the patient's say."""
    rows = {name: visits(name) for name in names}
    for name, count in VISITS.items():
        own = [[f"{name}-visit{n}", *row[1:]] for n, row in enumerate(visits(f"{said} {name}", count, PATIENT))]
        rows[name][7:7] = own
    return rows


class Clinics(Hospitals):
    def __init__(self, home, ids=False, pooled=False, rows=None, **settings):
        settings = {"data__subject_column": "mrn"} | settings
        super().__init__(home, ids, pooled, rows or with_the_patient(), **settings)

    def without(self, *people, **changes):
        """A fresh run that leaves these people out."""
        (self.home / "people.txt").write_text("\n".join(people))
        return self.train(exclude_subjects="people.txt", **changes)

    def admit(self, **added):
        self.write(**{name: [*self.rows.get(name, ()), *rows] for name, rows in added.items()})

    def delete(self, person):
        self.write(**{name: [row for row in rows if row[-1] != person] for name, rows in self.rows.items()})

    def _text(self, rows, more=""):
        return super()._text(rows, f",mrn{more}" if not rows or np.size(rows[0]) > 5 else "")
