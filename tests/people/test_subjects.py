"""Who each row is about, in every kind of source, and in a file of people to forget."""

import numpy as np
import pytest
from PIL import Image

import fedunlearn
from fedunlearn import Refused
from fedunlearn.settings.record_ids import read_subjects
from tests.visits import PATIENT, visits

TASK = """
import numpy as np

def load(client: int):
    x = np.random.default_rng(client).normal(size=(12, 4)).astype("float32")
    return [{ITEM} for row in range(12)]
"""
ITEMS = {
    "who": '{"x": x[row], "label": row % 2, "who": 7 + row // 3 + client}',
    "3": "(x[row], row % 2, 7 + row // 3 + client)",
}


def arrays(home):
    for client in range(2):
        x, rows = np.random.default_rng(client).normal(size=(12, 4)).astype("float32"), np.arange(12)
        np.savez(home / "data" / f"{client}.npz", x=x, y=rows % 2, who=(7 + rows // 3 + client).astype(float))
    return {"data.source": "data", "data.subject-column": "who"}


def images(home, pattern):
    for client, row in np.ndindex(2, 12):
        name = pattern.format(subject=f"{7 + row // 3 + client:03}", **{"class": row % 2}).replace("*", f"{row}.png")
        path = home / "data" / str(client) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng([client, row]).integers(0, 255, (4, 4), np.uint8)).save(path)
    return {"data.source": "data", "data.subject-column": pattern}


def function(home, member):
    (home / f"task_{member}.py").write_text(TASK.replace("{ITEM}", ITEMS[member]))
    return {"data.source": f"task_{member}:load", "data.clients": 2, "data.subject-column": member}


SOURCES = {
    "arrays": arrays,
    "file names": lambda home: images(home, "{class}/scan-{subject}_*"),
    "a folder for each person in a class": lambda home: images(home, "{class}/{subject}/*"),
    "a folder for each class in a person": lambda home: images(home, "{subject}/{class}/*"),
    "dicts": lambda home: function(home, "who"),
    "tuples": lambda home: function(home, "3"),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_person_is_forgotten_in_every_kind_of_source(source, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "people.txt").write_text("8")
    settings = SOURCES[source](tmp_path) | {"rounds": 2, "data.test-share": 0, "workers": 1}
    run = fedunlearn.train(out=tmp_path / "run", settings=settings, home=tmp_path)
    fresh = fedunlearn.train(out=tmp_path / "b", settings=settings | {"exclude-subjects": "people.txt"}, home=tmp_path)
    receipt = run.forget(subject=8)
    assert [own.trained_rows for own in receipt.found.clients.values()] == [3, 3] and run.status().classes == (0, 1)
    assert receipt.model_before != receipt.model_after == fresh.model_sha256


def test_the_subject_is_no_input_and_is_not_needed_to_predict(clinics):
    rows = {name: [[*row[:-1], str(number % 3)] for number, row in enumerate(visits(name))] for name in "ab"}
    run = clinics(rows=rows, data__test_share=0).train(rounds=1)
    assert [column.name for column in run.folder.config.data.columns] == ["age", "pressure", "ward"]
    assert run.predict({"age": [50], "pressure": [120], "ward": ["A"]}).shape == (1, 2)


def test_ids_that_differ_only_in_spelling_within_a_file_need_a_setting(clinics):
    project = clinics(data__test_share=0)
    project.admit(a=visits("other", 1, PATIENT.lower()))
    with pytest.raises(Refused, match=r"rows 7 and 43 .* data\.subject-ids") as refusal:
        project.train()
    assert "480217" not in str(refusal.value)
    runs = (project.train(rounds=1, data__subject_ids=way) for way in ("loose", "exact"))
    assert [run.locate(subject=PATIENT).clients["a"].rows for run in runs] == [4, 3]


@pytest.mark.parametrize(
    ("form", "added", "cause"),
    [
        ({}, visits("x", 1, " "), 'row 43 .* has no "mrn"'),
        ({"data__subject_column": "nrm"}, [], 'no column "nrm"'),
        ({"data__features": "age,mrn"}, [], "cannot be the label or an input"),
        ({"pooled": True, "data__subject_column": "site"}, [], "no secret"),
        ({"data__subject_column": "", "data__id_column": "mrn"}, [], r"belongs in data\.subject-column"),
    ],
)
def test_rows_that_could_not_be_forgotten_by_person_are_refused(clinics, form, added, cause):
    project = clinics(**form)
    project.admit(a=added)
    with pytest.raises(Refused, match=cause):
        project.train()


@pytest.mark.parametrize(
    "text", ["P1\nP, 2", '\ufeff"P1"\r\n\r\n"P, 2"\r\n', 'P1;;\n;;\n"P, 2";;', 'P1,Ann\n"P, 2",Bo']
)
def test_a_list_of_people_is_read_as_spreadsheets_save_it_or_is_refused(text, tmp_path):
    (file := tmp_path / "people.csv").write_text(text, encoding="utf-8", newline="")
    if '"P, 2"' in text and "Ann" not in text:
        assert read_subjects(file) == ["P1", "P, 2"]
    else:
        with pytest.raises(Refused, match="several columns"):
            read_subjects(file)
