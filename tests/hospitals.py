"""A small project for tests of files that move and change: five hospitals' CSV files, and a model of its own."""

import itertools
import shutil

import numpy as np

import fedunlearn
from fedunlearn.storage.rounds import RoundLog

MODEL = """
from torch import nn

def build(shape, classes):
    return nn.Sequential(nn.Linear(shape[0], 6), nn.ReLU(), nn.Linear(6, classes))

def three_outputs(shape):
    return build(shape, 3)
"""
PURGE = {"strategy": "purge", "purge.students": 2, "purge.teacher-epochs": 1, "purge.student-epochs": 1}
PURGE |= {"purge.teacher-slices": 2, "purge.transfer": "transfer.csv"}


def patients(name, count=40, labels=("no", "yes"), shift=0.0):
    """Rows of text cells: an id, two numbers, a ward and a label."""
    rng, rows = np.random.default_rng(list(name.encode())), []
    for number in range(count):
        y = number % len(labels) if number < len(labels) else int(rng.integers(len(labels)))
        age, pressure = rng.normal(50 + 8 * y + shift, 10), rng.normal(120 - 10 * y, 12)
        rows.append([f"{name}-p{number}", f"{age:.1f}", f"{pressure:.1f}", str(rng.choice(list("ABC"))), labels[y]])
    return rows


class Hospitals:
    """`rows` is what the files say. With `pooled` they are one file, with a column for the owner."""

    def __init__(self, home, ids=False, pooled=False, rows=None, **settings):
        self.home, self.ids, self.pooled, self.settings = home, ids, pooled, settings
        self.rows, self._numbers = rows or {name: patients(name) for name in "abcde"}, itertools.count()
        (home / "data").mkdir(parents=True)
        (home / "model.py").write_text(MODEL)
        (home / "transfer.csv").write_text(self._text(patients("transfer", 60)))
        self.write()

    def write(self, **changed):
        """Rewrite the files. None takes a client's away."""
        self.rows = {name: rows for name, rows in sorted((self.rows | changed).items()) if rows is not None}
        texts = {name: self._text(rows) for name, rows in self.rows.items()}
        if self.pooled:
            texts = {"all": self._text([[*row, name] for name, rows in self.rows.items() for row in rows], ",site")}
        for path in (self.home / "data").iterdir():
            if texts.get(path.stem) != path.read_text():
                path.unlink()
        for name, text in texts.items():
            if not (path := self.home / "data" / f"{name}.csv").exists():
                path.write_text(text)

    def train(self, out=None, engine="local", **changes):
        """Keywords are settings, with `__` for a dot and `_` for a hyphen."""
        settings = {"data.source": "data", "model.name": "model:build", "rounds": 5, "workers": 1}
        settings |= {"data.source": "data/all.csv", "data.partition": "site"} if self.pooled else {}
        settings |= {"data.id-column": "patient"} if self.ids else {}
        changes = {key.replace("__", ".").replace("_", "-"): value for key, value in (self.settings | changes).items()}
        out = out or self.home / "runs" / str(next(self._numbers))
        return fedunlearn.train(out=out, settings=settings | changes, engine=engine, home=self.home)

    def excluding(self, clients=(), rows=None, **changes):
        """A fresh run that leaves these out."""
        for name, ids in (rows or {}).items():
            (self.home / f"{name}.txt").write_text("\n".join(map(str, ids)))
        samples = ",".join(f"{name}:{name}.txt" for name in rows or ())
        return self.train(exclude=",".join(clients), exclude_samples=samples, **changes)

    def twin(self, **changed):
        """The same project in a new folder, with other files."""
        rows = {name: own for name, own in (self.rows | changed).items() if own is not None}
        home = self.home.with_name(f"{self.home.name}-twin{next(self._numbers)}")
        return Hospitals(home, self.ids, self.pooled, rows, **self.settings)

    def move(self, place):
        self.home = shutil.move(self.home, place)

    def names(self, client, numbers):
        """What a request calls these of the client's first rows."""
        before = sum(len(rows) for name, rows in self.rows.items() if name < client) if self.pooled else 0
        return [f"{client}-p{number}" if self.ids else str(before + number) for number in numbers]

    def _text(self, rows, more=""):
        lines = [["patient", "age", "pressure", "ward", f"label{more}"], *rows]
        return "".join(",".join(line[0 if self.ids else 1 :]) + "\n" for line in lines)


def renamed_wards(rows):
    return [[*row[:3], f"Ward {row[3]}", row[4]] for row in rows]


def respelt_ids(rows):
    return [[row[0].upper(), *row[1:]] for row in rows]


def shuffled(rows):
    return [rows[place] for place in np.random.default_rng(0).permutation(len(rows))]


def rows_in(run, client, number):
    return RoundLog(run.folder).cohort(number)[client].rows


def files_with(marker, folder):
    return [path.name for path in folder.rglob("*") if path.is_file() and marker.encode() in path.read_bytes()]
