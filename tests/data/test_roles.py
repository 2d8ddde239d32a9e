"""Which column is the label, which are inputs, and what is refused as being in doubt."""

import io
import json
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from fedunlearn import Refused
from fedunlearn.data import files
from fedunlearn.settings.data import Data

RNG = np.random.default_rng(0)
ROWS = 120
NOT_INPUTS = {
    "idx": range(ROWS),
    "n": range(1, ROWS + 1),
    "shuffled": RNG.permutation(ROWS) + 5000,
    "every third": RNG.choice(3 * ROWS, ROWS, replace=False),
    "patient_id": np.arange(ROWS) // 12,
    "PatientID": [f"P{n // 12}" for n in range(ROWS)],
    "patient_nbr": RNG.integers(10**7, size=40).repeat(3),
    "subject#": np.arange(ROWS) // 30,
    "visitId": np.arange(ROWS) // 2,
    "MRN": np.arange(ROWS) // 4 * 977,
}
IN_DOUBT = {
    "ward_id": np.arange(ROWS) % 4,
    "subject": np.arange(ROWS) % 10,
    "code": [f"K{n % 30:03}" for n in range(ROWS)],
    "who": [f"{first} {last}" for first in ("Al", "Bo", "Cy", "Di", "Ed") for last in "ABCDEFGH"] * 3,
}
INPUTS = {
    "income": RNG.choice(10**6, ROWS, replace=False),
    "paid": np.arange(ROWS) % 7,
    "hour": np.arange(ROWS) % 24,
    "country": [f"Land {'abcdefghijklmnopqrstuv'[n % 22]}" for n in range(ROWS)],
}


@pytest.fixture
def with_column(write, patients):
    def with_column(name, values):
        return write("a.csv", [[extra, *row] for extra, row in zip([name, *values], patients(ROWS), strict=True)])

    return with_column


def inputs(loaded):
    return [column.name for column in loaded[0].columns]


@pytest.mark.parametrize("name", NOT_INPUTS)
def test_a_counter_or_an_id_is_no_input_unless_a_setting_says_so(name, load, with_column):
    path = with_column(name, NOT_INPUTS[name])
    assert inputs(load(path)) == ["age", "dose", "ward"]
    assert inputs(load(path, features=[name, "age"])) == [name, "age"]


@pytest.mark.parametrize("name", IN_DOUBT)
def test_what_could_be_a_category_or_an_id_is_refused_until_a_setting_says_which(name, load, with_column):
    path = with_column(name, IN_DOUBT[name])
    with pytest.raises(Refused, match=rf"a\.csv .*: {name}\. .*data\.categories or in data\.ignore"):
        load(path)
    assert inputs(load(path, ignore=name)) == ["age", "dose", "ward"]
    assert inputs(load(path, categories=name))[0] == name


@pytest.mark.parametrize("name", INPUTS)
def test_a_measurement_is_not_taken_for_an_id(name, load, with_column):
    assert inputs(load(with_column(name, INPUTS[name])))[0] == name


@pytest.mark.parametrize("name", ["idx", "line"])
def test_a_counter_does_not_take_the_place_of_the_text(name, load, write):
    rows = ({"sentence": f"the soup was cold on day {n}", "label": n % 2, name: n} for n in range(40))
    assert inputs(load(write("a.jsonl", "\n".join(map(json.dumps, rows))))) == ["sentence"]


@pytest.mark.parametrize(
    ("header", "row", "label"),
    [
        ("x,y,z,activity", lambda n: [n % 13, n % 11, n % 7, "ab"[n % 2]], "activity"),
        ("Class,Age,Survived", lambda n: [n % 3, n % 50, n % 2], "Survived"),
        ("kind,x,y", lambda n: ["ab"[n % 2], n % 31, n % 29], "kind"),
        ("label,size,target", lambda n: ["abc"[n % 3], n % 9, n % 2], "target"),
        ("", lambda n: [n % 3, n % 2, n / 7], "2"),
    ],
)
def test_a_label_column_that_has_a_rival_is_refused_until_it_is_named(header, row, label, load, write):
    path = write("a.csv", [header.split(",")] * bool(header) + [row(n) for n in range(ROWS)])
    with pytest.raises(Refused, match=r"(?i)which column of .*a\.csv holds the labels.*set data\.label"):
        load(path)
    assert len(load(path, label=label)[0].classes) == 2


@pytest.mark.parametrize("header", ["sex,size,class", "x,size,y", "class,size,label"])
def test_a_label_column_in_the_last_place_needs_no_setting(header, load, write):
    path = write("a.csv", [header.split(","), *([n % 3, n / 7, "ab"[n % 2]] for n in range(ROWS))])
    assert load(path)[0].classes == ("a", "b")


def test_files_with_no_header_must_have_their_labels_in_one_place(load, write):
    rows = [[n / 7, n / 3, n % 2] for n in range(40)]
    test = write("held.csv", [row[::-1] for row in rows])
    with pytest.raises(Refused, match=r"column 3 of .*a\.csv but column 1 of .*held\.csv\. Set data\.label"):
        load(write("a.csv", rows), test=str(test))


@pytest.mark.parametrize("source", ["sites/a.csv", "sites"])
@pytest.mark.parametrize("spelt", ["Ill", "ill.", "N/A"])
def test_a_test_file_is_blamed_for_its_own_labels(source, spelt, load, write, patients, tmp_path):
    write("sites/a.csv", patients())
    test = write("held.csv", [*patients(), ["50", "1.5", "east", spelt]])
    with pytest.raises(Refused, match=rf'^\S*held\.csv has the label "{spelt}"'):
        load(tmp_path / source, test=str(test))


def parquet(folder, **columns):
    pq.write_table(pa.table({"label": [0, 1] * 10, "a": np.arange(20) / 3, **columns}), folder / "a.parquet")
    return folder / "a.parquet"


def test_uuids_are_record_ids_as_they_are_written_and_never_inputs(load, tmp_path):
    ids = [uuid.UUID(int=2**127 + n) for n in range(20)]
    path = parquet(tmp_path, key=pa.array([value.bytes for value in ids], pa.uuid()))
    assert inputs(load(path)) == ["a"]
    assert files.read(path, Data(**{"id-column": "key"})).rows.ids.tolist() == list(map(str, ids))


@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary(), pa.binary(2)])
def test_a_column_of_hashes_does_not_replace_the_other_inputs(kind, load, tmp_path):
    assert inputs(load(parquet(tmp_path, digest=pa.array([bytes([255, n]) for n in range(20)], kind)))) == ["a"]


def png():
    Image.new("L", (8, 8)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("values", "shape"), [([[1.0, 2.0]] * 20, (2,)), ([png()] * 20, (1, 8, 8))], ids=["list", "png"]
)
def test_lists_or_images_beside_other_inputs_are_refused_until_one_is_chosen(values, shape, load, tmp_path):
    path = parquet(tmp_path, more=values)
    with pytest.raises(Refused, match=r'"more" .* along with a\. Name it in data\.features'):
        load(path)
    assert inputs(load(path, ignore="more")) == ["a"]
    assert load(path, features="more")[0].shape == shape
