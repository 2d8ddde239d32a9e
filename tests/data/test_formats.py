"""The kinds of file that public data sets and hospitals come with."""

import json
import logging
import sys
import types
import zipfile
from xml.sax.saxutils import escape

import numpy as np
import pyarrow as pa
import pytest
import torch

from fedunlearn import Refused
from fedunlearn.data import files
from fedunlearn.settings.data import Data

OPEN_XML = "http://schemas.openxmlformats.org"


def workbook(path, **sheets):
    """Write the parts of an .xlsx file that a reader needs."""

    def cell(value):
        return (
            f'<c t="inlineStr"><is><t>{escape(value)}</t></is></c>'
            if isinstance(value, str)
            else f"<c><v>{value}</v></c>"
        )

    link = f"{OPEN_XML}/officeDocument/2006/relationships"
    listed = "".join(f'<sheet name="{name}" sheetId="{n + 1}" r:id="{name}"/>' for n, name in enumerate(sheets))
    links = "".join(f'<Relationship Id="{n}" Type="{link}/worksheet" Target="worksheets/{n}.xml"/>' for n in sheets)
    book = f'<Relationship Id="book" Type="{link}/officeDocument" Target="xl/workbook.xml"/>'
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("_rels/.rels", f"<Relationships>{book}</Relationships>")
        file.writestr("xl/workbook.xml", f'<workbook xmlns:r="{link}"><sheets>{listed}</sheets></workbook>')
        file.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        for name, rows in sheets.items():
            body = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
            file.writestr(f"xl/worksheets/{name}.xml", f"<worksheet><sheetData>{body}</sheetData></worksheet>")
    return path


def typed(rows):
    return [rows[0], *([int(age), float(dose), *rest] for age, dose, *rest in rows[1:])]


def assert_same(got, wanted):
    assert got[0].model_dump(exclude={"source_sha256"}) == wanted[0].model_dump(exclude={"source_sha256"})
    assert torch.equal(got[1]["0"].x, wanted[1]["0"].x) and torch.equal(got[1]["0"].y, wanted[1]["0"].y)


SPACED = {
    "one space": lambda text: text.replace(",", " "),
    "aligned": lambda text: "".join("".join(f"{c:>9}" for c in line.split(",")) + " \n" for line in text.splitlines()),
    "quoted": lambda text: text.replace(",", " ").replace("east", '"east"'),
    "decimal commas": lambda text: text.replace(",", " ").replace(".", ","),
    "no-break spaces": lambda text: text.replace(",", "\xa0"),
    "BOM, CRLF and a title": lambda text: "\ufeffWard report\r\n\r\n" + text.replace(",", " ").replace("\n", "\r\n"),
}


@pytest.mark.parametrize("form", SPACED)
def test_a_table_separated_by_spaces_gives_what_csv_gives(form, load, write, patients):
    clean = write("a.csv", patients())
    assert_same(load(write("a.txt", SPACED[form](clean.read_text()))), load(clean))


def test_the_separator_can_be_stated(write):
    path = write("a.data", "red round\tapple\nlong yellow\tbanana\n" * 3)
    assert files.read(path, Data(separator="space", label="3")).rows.y.tolist() == ["apple", "banana"] * 3


@pytest.mark.parametrize(
    "odd",
    [
        ['"We shall see, she began', 'and that was that."'],
        ['"We shall see, she began', 'he called it "fine" and left'],
        ['"Fine" is what he called it', "nothing more"],
    ],
)
def test_quotes_in_a_tsv_of_sentences_are_text(odd, write):
    texts = ["a plain remark", odd[0], "another remark", odd[1], "the last remark"]
    path = write("a.tsv", "sentence\tlabel\n" + "".join(f"{text}\t{n % 2}\n" for n, text in enumerate(texts)))
    assert files.read(path, Data()).rows.x.cells["sentence"].to_pylist() == texts


def test_a_tsv_that_a_spreadsheet_quoted_is_unquoted_unless_a_setting_says_not_to(write):
    texts = ['he said "no"', "two\nlines", "a\ttab"]
    path = write("a.tsv", [["text", "label"], *([text, "x"] for text in texts)], "\t")
    assert files.read(path, Data()).rows.x.cells["text"].to_pylist() == texts
    path = write("b.tsv", 'text\tlabel\n"Yes"\tx\n')
    assert files.read(path, Data(quotes="no")).rows.x.cells["text"].to_pylist() == ['"Yes"']


def test_a_spreadsheet_gives_what_csv_gives(load, write, patients, tmp_path):
    path = workbook(tmp_path / "a.XLSX", empty=[], data=[["Ward report"], [], *typed(patients())])
    assert_same(load(path), load(write("a.csv", patients())))


def test_a_spreadsheet_s_numbers_do_not_depend_on_the_decimal_mark(tmp_path):
    path = workbook(tmp_path / "a.xlsx", data=[["dose", "label"], [1.234, 0], [2.5e2, 1]])
    assert files.read(path, Data(decimal=",")).rows.x.cells["dose"].to_pylist() == [1.234, 250]


def test_one_of_several_sheets_must_be_named(load, write, patients, tmp_path):
    path = workbook(tmp_path / "a.xlsx", march=typed(patients(30)), april=typed(patients(20)))
    with pytest.raises(Refused, match=r"march, april\. Name one in data\.sheet"):
        load(path)
    with pytest.raises(Refused, match='Did you mean "april"'):
        load(path, sheet="apri")
    assert len(load(path, sheet="april")[1]["0"]) == 20
    with pytest.raises(Refused, match=r"b\.xlsx as a spreadsheet"):
        load(write("b.xlsx", "junk"))


def leaf(users, x=lambda user, n: [n / 4, len(user)], rows=4):
    own = {user: {"x": [x(user, n) for n in range(rows)], "y": [n % 2 for n in range(rows)]} for user in users}
    return json.dumps({"users": users, "num_samples": [rows] * len(users), "user_data": own})


@pytest.mark.parametrize("source", ["set/train/part_0.json", "set/train", "set"])
def test_each_of_leaf_s_users_is_a_client(source, load, write, tmp_path):
    write("set/train/part_0.json", leaf(["ann", "bo"]))
    write("set/train/part_1.json", leaf(["cy"]))
    write("set/test/part_0.json", leaf(["ann", "bo", "cy"], rows=2))
    rows = load(tmp_path / source)[1]
    assert list(rows) == ["ann", "bo", "cy"][: 2 if source.endswith("json") else 3]
    assert (rows["bo"].x.tolist(), rows["bo"].y.tolist()) == ([[n / 4, 2] for n in range(4)], [0, 1, 0, 1])


def test_a_leaf_user_is_forgotten_as_if_never_there(train, write):
    path = write("a.json", leaf(["ann", "bo", "cy"], rows=20))
    run = train(data__source=path, rounds=2)
    run.forget("bo", method="retrain")
    assert run.model_sha256 == train(data__source=path, rounds=2, exclude="bo").model_sha256


def test_leaf_s_rows_of_texts_are_columns(load, write):
    path = write("a.json", leaf(["ann", "bo"], lambda user, n: ["NO_QUERY", f"{user} had a fine day {n}"]))
    assert [column.name for column in load(path, model="text")[0].columns] == ["x2"]


@pytest.mark.parametrize("text", ["[1]", '{"users": []}', '{"user_data": {"a": {"x": [[1]], "y": []}}}', "{"])
def test_other_json_is_refused(text, load, write):
    with pytest.raises(Refused, match=r"a\.json as LEAF's JSON"):
        load(write("a.json", text))


def test_medmnist_s_names_give_its_training_and_test_rows(tmp_path):
    sizes = {"train": 6, "val": 3, "test": 4}
    images = {f"{split}_images": np.full((n, 8, 8), n, np.uint8) for split, n in sizes.items()}
    np.savez(tmp_path / "a.npz", **images, **{f"{s}_labels": np.arange(n)[:, None] % 2 for s, n in sizes.items()})
    read = files.read(tmp_path / "a.npz", Data())
    assert (read.rows.x.max(), read.rows.y.tolist(), read.test.x.max(), len(read.test)) == (6, [0, 1] * 3, 4, 4)


def test_every_kind_of_table_in_a_folder_is_a_client_and_what_is_not_read_is_named(train, write, patients, caplog):
    for name, separator in {"a.csv": ",", "b.DATA": ",", "c.txt": " ", "d/rows.data": ";"}.items():
        folder = write(f"sites/{name}", patients(), separator).parents[name.count("/")]
    workbook(folder / "e.xlsx", data=typed(patients()))
    workbook(folder / "a.xlsx", data=typed(patients(seed=1)))
    for name in ("README.txt", "sites.names", "f.sav", "todo.txt", "d/more.sav"):
        write(f"sites/{name}", "Ask the wards, again, for their files.\nThen train.\n")
    with caplog.at_level(logging.WARNING, "fedunlearn"):
        assert list(train(data__source=folder, rounds=1).status().clients) == list("abcde")
    assert "are not read: a.xlsx, f.sav, todo.txt, d/more.sav." in caplog.text


def test_a_working_copy_beside_a_client_s_file_adds_no_rows(load, write, patients, tmp_path):
    write("sites/a/rows.csv", patients())
    write("sites/a/raw.txt", patients())
    assert len(load(tmp_path / "sites")[1]["a"]) == 40


@pytest.mark.parametrize("named", [False, True])
def test_a_pair_of_files_as_uci_publishes_them(named, train, write, patients):
    lines = [", ".join(row) for row in patients(300)[1:]]
    data = write("set/set.data", "\n".join(lines[:200]) + "\n\n")
    test = write("set/set.test", "|1x3 Cross validator\n" + "".join(f"{line}.\n" for line in lines[200:]))
    write("set/set.names", "ill, well.\nage: continuous.\n")
    source = {"data__source": data, "data__test": test} if named else {"data__source": data.parent}
    run = train(data__label=4, data__partition="iid", **source)
    assert run.folder.config.data.classes == ("ill", "well") and run.status().accuracy > 0.8
    assert run.forget("1").state == "done" and len(run.predict(test)) == 100


def test_a_named_data_set_is_fetched_without_reporting_its_use(load, monkeypatch):
    class Split:
        def with_format(self, name):
            return pa.table({"a": [0.5, 1.5], "label": [0, 1]})

    counted, config = [], types.SimpleNamespace(HF_UPDATE_DOWNLOAD_COUNTS=True)

    def load_dataset(name, subset):
        counted.append((name, subset, config.HF_UPDATE_DOWNLOAD_COUNTS))
        return {"train": Split()}

    monkeypatch.setitem(sys.modules, "datasets", types.SimpleNamespace(config=config, load_dataset=load_dataset))
    monkeypatch.setitem(sys.modules, "flwr_datasets", None)  # importing it would now fail
    assert len(load("flwr:org/set:part")[1]["0"]) == 2
    assert counted == [("org/set", "part", False)] and config.HF_UPDATE_DOWNLOAD_COUNTS
