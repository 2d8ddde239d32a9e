import csv
import logging

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedunlearn import Refused
from fedunlearn.core.schema import Schema
from fedunlearn.data import encoding, scaling, source
from fedunlearn.settings.loading import parse


@pytest.fixture
def hospitals(write, patients, tmp_path):
    for number, name in enumerate("abc"):
        write(f"sites/{name}.csv", patients(100, number))
    return tmp_path / "sites"


@pytest.mark.parametrize("site", "abc")
def test_columns_are_matched_by_name_whichever_client_reorders_them(site, hospitals, load, write, patients):
    schema, wanted = load(hospitals)
    header, *rows = patients(100, "abc".index(site))
    write(f"sites/{site}.csv", [row[::-1] for row in [[f" {name.upper()}" for name in header], *rows]])
    got_schema, got = load(hospitals)
    assert got_schema == schema
    assert torch.equal(got[site].x, wanted[site].x)


def test_a_client_that_lacks_a_column_is_named(hospitals, load, write, patients):
    write("sites/b.csv", [row[1:] for row in patients()])
    with pytest.raises(Refused, match=r'b\.csv has no column "age"'):
        load(hospitals)
    assert [column.name for column in load(hospitals, ignore="age")[0].columns] == ["dose", "ward"]


@pytest.mark.parametrize(
    ("first", "second", "classes"),
    [
        (["1", "2"], ["2", "10"], (1, 2, 10)),
        (["1.0", "5.0"], ["5", "5"], (1, 5)),
        (["dog", "cat"], ["dog", "dog"], ("cat", "dog")),
        (["007", "7"], ["None", "7"], ("007", "7", "None")),
    ],
)
def test_the_federation_has_one_class_list_in_users_own_labels(first, second, classes, load, write, tmp_path):
    for name, labels in {"a": first, "b": second}.items():
        write(f"sites/{name}.csv", [["x", "label"], *enumerate(labels)])
    schema, rows = load(tmp_path / "sites")
    assert schema.classes == classes
    assert [str(classes[y]) for y in rows["b"].y] == second


@pytest.mark.parametrize("missing", ["", "NaN", "NA", "n/a", "?", "null"])
def test_a_missing_number_is_the_centre_and_a_missing_category_is_zeros(missing, load, write, patients):
    rows = patients()
    rows[4][:3] = [missing] * 3
    x = load(write("a.csv", rows))[1]["0"].x
    assert not x[3].any()
    assert x[2].any()


def test_numbers_are_brought_near_zero_mean_and_unit_spread(hospitals, load):
    x = torch.cat([rows.x[:, :2] for rows in load(hospitals)[1].values()])
    assert x.mean(0).abs().max() < 0.75
    assert 0.6 < x.std(0).min() <= x.std(0).max() < 1.5


def test_what_a_site_tells_the_server_holds_no_cell_of_its_file(write, patients, tmp_path):
    header, *rows = patients(60)
    extra = [[f"Ann Smith{n}", f"seen in clinic about matter {n} today", f"{7000 + n}", "61.803"] for n in range(60)]
    rows[0][1:3] = ["987654.32", "leprosy ward"]
    path = write(
        "a.csv", [[*header, "name", "notes", "patient_id", "fee"], *map(list.__add__, rows, extra, strict=True)]
    )
    described = source.describe_file(path, parse({}))
    sent = described.model_dump_json()
    assert Schema.model_validate_json(sent) == described
    for secret in ("Smith", "clinic", "leprosy", "east", "98765", "700", "61.8", str(tmp_path)):
        assert secret not in sent
    assert [column.name for column in encoding.agree([("a", described)], parse({})).columns] == [
        "age",
        "dose",
        "ward",
        "fee",
    ]


def test_a_tiny_client_says_nothing_of_its_values(write, patients):
    schema = source.describe_file(write("a.csv", patients(9)), parse({}))
    assert [column.scaling for column in schema.columns] == [None] * 3


@given(st.integers(0, 1000), st.floats(1e3, 1e90))
def test_how_far_out_an_outlier_lies_does_not_show(seed, outlier):
    values = np.random.default_rng(seed).normal(50, 10, 30)
    assert scaling.measure(np.append(values, outlier)) == scaling.measure(np.append(values, 999))


def test_one_client_s_wild_values_do_not_set_the_scaling(hospitals, load, write, patients):
    before = load(hospitals)[0].columns[0].scaling
    header, *rows = patients(500)
    write("sites/wild.csv", [header, *([f"{row[0]}000000", *row[1:]] for row in rows)])
    schema, got = load(hospitals)
    assert schema.columns[0].scaling.scale <= 2 * before.scale
    assert got["wild"].x.abs().max() < 25


def test_a_column_of_names_is_not_published_as_the_class_list(load, write):
    with pytest.raises(Refused, match="seems not to hold classes") as refusal:
        load(write("a.csv", [["x", "label"], *([n, f"Smith{n}"] for n in range(50))]))
    assert "Smith" not in str(refusal.value)


def test_with_a_reference_file_no_client_shapes_the_schema(hospitals, load, write, patients):
    reference = str(write("public.csv", [[*row[:1], *row[2:]] for row in patients(50, 9)]))
    schema = load(hospitals, reference=reference)[0]
    assert schema == source.reference_schema(parse({"data.reference": reference}))
    assert [column.name for column in schema.columns] == ["age", "ward"]


def test_classes_and_shape_state_a_schema_with_no_file():
    stated = {"data.classes": "10, 2", "data.shape": "28,28"}
    assert encoding.stated(parse(stated)) == Schema(classes=(2, 10), shape=(28, 28), kind="pixels")
    assert encoding.stated(parse({"data.classes": "a,b"})) is None


def test_a_label_outside_the_stated_classes_is_refused(hospitals, load):
    assert load(hospitals, classes="well,ill,dead")[0].classes == ("dead", "ill", "well")
    with pytest.raises(Refused, match=r'a\.csv: row \d+ .* "well"'):
        load(hospitals, classes="ill,healthy")


def test_codes_can_be_declared_categories_and_columns_that_are_left_out_are_named(load, write, caplog):
    rows = [["id", "zone", "label"], *([n, n % 3, "ab"[n % 2]] for n in range(30))]
    with caplog.at_level(logging.WARNING, "fedunlearn"):
        schema, got = load(write("a.csv", rows), categories="zone")
    assert "id (identifier)" in caplog.text
    assert [(column.name, column.role) for column in schema.columns] == [("zone", "category")]
    assert torch.linalg.matrix_rank(got["0"].x) == 3


@pytest.mark.parametrize("key", ["label", "id_column", "features", "text", "categories", "partition", "ignore"])
def test_a_misspelt_column_is_refused_with_the_nearest(key, load, write, patients):
    with pytest.raises(Refused, match=r'no column "wrd".*Did you mean "ward"'):
        load(write("a.csv", patients()), **{key: "wrd"})


def test_predict_takes_every_form_of_a_table_alike_and_answers_in_users_labels(hospitals, train, write, patients):
    run = train(data__source=hospitals, data__ignore="ward")
    header, *rows = patients(30, 7)
    wanted = run.predict(write("new.csv", [header, *rows]), out=hospitals.parent / "out.csv")
    numbers = np.array([row[:2] for row in rows], float)
    for form in (
        write("reordered.csv", [row[1::-1] for row in [header, *rows]], ";"),
        write("bare.csv", [row[:2] for row in rows]),
        {"dose": numbers[:, 1], "age": numbers[:, 0]},
        numbers,
    ):
        assert np.array_equal(run.predict(form), wanted)
    assert np.allclose(run.predict(write("one.csv", [header, rows[0]])), wanted[:1], atol=1e-6)
    with (hospitals.parent / "out.csv").open(newline="") as file:
        written = list(csv.DictReader(file))
    assert [row["prediction"] for row in written] == ["ill" if ill > 0.5 else "well" for ill, _ in wanted]
    assert np.array_equal(np.array([row["ill"] for row in written], np.float32), wanted[:, 0])
    with pytest.raises(Refused, match='no column "dose"'):
        run.predict({"age": [50]})


def test_an_input_that_looks_like_a_label_is_still_an_input_when_predicting(train, write):
    rows = [[n % 2, n / 7, "ab"[n % 2]] for n in range(60)]
    run = train(data__source=write("a.csv", rows), data__label="3", rounds=1)
    assert np.array_equal(run.predict(write("new.csv", [row[:2] for row in rows])), run.predict(write("b.csv", rows)))


def test_a_test_file_needs_no_record_ids_and_is_no_client_even_among_the_clients_files(load, write, patients, tmp_path):
    write("sites/a.csv", [[*row, n or "record"] for n, row in enumerate(patients())])
    test = write("sites/held-back.csv", patients(20, 5))
    assert list(load(tmp_path / "sites", test=str(test), id_column="record")[1]) == ["a"]
