import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fedunlearn import Refused
from fedunlearn.data import files
from fedunlearn.settings.data import Data


def european(text):
    return text.replace(",", ";").replace(".", ",")


SAVED_AS = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "no last newline": str.strip,
    "tabs": lambda text: text.replace(",", "\t"),
    "semicolons and decimal commas": european,
    "empty rows": lambda text: "\n,,,\n" + text.replace("\n", "\n\n,,,\n  \n", 3) + ",,,\n\n",
    "a title": lambda text: "Ward report, March\n\n" + text,
    "a padded title": lambda text: "Ward report,,,\nExported:,2024-03-01,,\n,,,\n" + text,
    "a title as wide as the table": lambda text: "Wards east, west and south, March, 2024\n" + text,
    "a title and much padding": lambda text: ("Report,,,\n" + text).replace("\n", ",,,,,,\n"),
    "Excel's separator line": lambda text: "sep=;\n" + european(text),
    "spaces": lambda text: text.replace(",", " , "),
    "an empty last column": lambda text: text.replace("\n", ",\n"),
    "an index": lambda text: "".join(f"{n - 1 if n else ''},{line}\n" for n, line in enumerate(text.splitlines())),
    "all at once": lambda text: "\ufeffBericht für März;;;\r\n;;;\r\n" + european(text).replace("\n", "\r\n"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_gives_the_clean_file_s_rows(form, load, write, patients):
    clean = write("clean.csv", patients())
    (schema, wanted), (got_schema, got) = load(clean), load(write("saved.CSV", SAVED_AS[form](clean.read_text())))
    assert got_schema == schema
    assert torch.equal(got["0"].x, wanted["0"].x)
    assert torch.equal(got["0"].y, wanted["0"].y)
    assert got["0"].ids.tolist() == [str(number) for number in range(40)]


def test_parquet_and_json_lines_give_what_csv_gives(load, write, patients, tmp_path):
    header, *rows = patients()
    typed = [dict(zip(header, (int(age), float(dose), *rest), strict=True)) for age, dose, *rest in rows]
    pq.write_table(pa.Table.from_pylist(typed), tmp_path / "rows.parquet")
    lines = write("rows.jsonl", "\n".join(str(row).replace("'", '"') for row in typed))
    wanted = load(write("rows.csv", patients()))[1]["0"].x
    assert torch.equal(load(tmp_path / "rows.parquet")[1]["0"].x, wanted)
    assert torch.equal(load(lines)[1]["0"].x, wanted)


def cells(path, **data):
    return files.read(path, Data(**data)).rows.x.cells.to_pydict()


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (["1,234.5", "12"], [1234.5, 12]),
        (["1.234,5", "12"], [1234.5, 12]),
        (["0,125", "1,234"], [0.125, 1.234]),
        (["1 234,5", "−2"], [1234.5, -2]),
        (["$1,200.00", "15%"], [1200, 15]),
        (["1e3", "+2"], [1000, 2]),
        (["NA", "2"], [None, 2]),
        (["1970-01-03", "1970-01-01 12:00:00"], [2, 0.5]),
        (["02/01/1970", "21/01/1970"], [1, 20]),
        (["1/2/1970", "1/21/1970"], [1, 20]),
        (["02.01.1970", ""], [1, None]),
        (["2 January 1970", "21 Jan 1970"], [1, 20]),
    ],
)
def test_numbers_are_read_however_they_are_written(written, meant, write):
    assert cells(write("a.csv", [["value", "label"], *([cell, "a"] for cell in written)], ";"))["value"] == meant


def test_a_comma_that_could_mean_either_is_refused_until_the_file_or_a_setting_says(write):
    path = write("a.csv", "pay;label\n1,234;a\n2,500;b\n")
    with pytest.raises(Refused, match=r'"pay".*data\.decimal'):
        cells(path)
    assert cells(path, decimal=",")["pay"] == [1.234, 2.5]
    assert cells(path, decimal=".")["pay"] == [1234, 2500]
    assert cells(write("b.csv", "pay;rate;label\n1,234;0.5;a\n"))["pay"] == [1234]
    assert cells(write("c.csv", "pay;rate;label\n1.234;0,5;a\n"))["pay"] == [1234]


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n6.3,3.3,virginica\n5.8,2.7,virginica\n", "setosa setosa virginica virginica"),
        ("ham,See you\nspam,Win now\nham,On my way\nspam,Free cash\n", "ham spam ham spam"),
        ("1,NA,0.5\n2,3.5,0.25\n1,2.5,0.75\n2,1.5,0.125\n", "1 2 1 2"),
        ("0,1,2,label\n5,6,7,a\n8,9,1,b\n", "a b"),
        ("2019,2020,Class\n5,6,a\n8,9,b\n", "a b"),
        ("text,y\nfine,a\npoor,b\n", "a b"),
    ],
)
def test_a_first_row_is_a_header_only_if_it_is_one(text, labels, write):
    assert files.read(write("a.csv", text), Data()).rows.y.tolist() == labels.split()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,label\n", "no rows"),
        ("a,label\n1,x\n2,y\n3,4,x\n", "row 2 .* has 3 cells"),
        ("a,b,label\n1,2,x\n2,y\n3,4,x\n", "row 1 .* has 2 cells"),
        ("a,A,label\n1,2,x\n", '2 columns called "a"'),
        ("a,kind\n1,x\n2,y\n", "Set data.label to one of a, kind"),
        ("1,0.5,1\n0,0.25,0\n1,0.75,0\n0,0.1,1\n", "no header, so set data.label"),
        ("a,label\n1,x\n2,\n3,y\n", "row 1 .* has no label"),
        ("a,label\n1,0.5\n2,1.5\n", "row 0 .* fraction"),
        ("a,label\n1,yes\n2,no\n3,Yes\n", '"yes", and .* "Yes"'),
        ("a,label\n1,0\n2,1\n3,N/A\n", "seems to mean that there is none"),
        ("seen,label\n01/02/2024,x\n03/04/2024,y\n", 'column "seen" holds dates that can be read in more than one way'),
        ("a,label\n1,x\ninf,y\n", 'row 1 .*column "a" is infinite'),
        ("a,label\n" + "1,x\n2,y\n" * 5 + "4o,x\n", 'row 10 .*column "a" is not a number'),
        ('text,label\n"open,x\nshut,y\nmore,x\n', "line 2 opens a quote"),
        ('label,text\nx,fine\ny,good\nx,"open\ny,swallowed\n', "line 4 opens a quote"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(text, message, load, write):
    with pytest.raises(Refused, match=message) as refusal:
        load(write("bad.csv", text))
    assert "bad.csv" in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_refused_not_misread(encoding, load, tmp_path):
    (tmp_path / "a.csv").write_bytes(("a,label\n" + "1,x\n" * 5000 + "2,Süd\n").encode(encoding))
    with pytest.raises(Refused, match="UTF-8"):
        load(tmp_path / "a.csv")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(texts=st.lists(st.text('ab ,;"\n\t|é', max_size=12), min_size=1, max_size=8), separator=st.sampled_from(",;\t"))
def test_quoted_text_comes_back_whatever_it_holds(texts, separator, write):
    path = write("a.csv", [["label", "text"], *(["x", text] for text in texts)], separator)
    # In a TSV, a cell with both a tab and a line break can be, byte for byte, two rows of sentences with quotes.
    quotes = "yes" if separator == "\t" and any({"\t", "\n"} <= set(text) for text in texts) else "auto"
    assert cells(path, text="text", quotes=quotes)["text"] == [text.strip() for text in texts]
