import csv
import unicodedata

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedunlearn import Refused
from fedunlearn.data import partition
from fedunlearn.data.sources import open_source
from fedunlearn.settings.loading import parse

AWKWARD = ["St. Mary's", "007", "Zürich", "=1+1", "<b>"]
DATASETS = """
import pathlib, torch
from torch.utils.data import TensorDataset

def load(client):
    with open(pathlib.Path(__file__).with_name("calls"), "a") as calls:
        print(client, file=calls)
    x = torch.randn(40, 3)
    return TensorDataset(x, (x[:, 0] > 0).long())

def named(client: int):
    return [{"pixels": torch.full((2,), client + 0.5), "label": "ab"[n % 2], "id": f"r{n}"} for n in range(4)]

def pair(client):
    return load(client), TensorDataset(torch.zeros(3, 3), torch.zeros(3))

def ragged(client):
    return [(torch.zeros(n), n) for n in (1, 2)]

def broken(client):
    raise OSError("the disk is gone")
"""


@given(st.integers(1, 200), st.integers(1, 30), st.floats(0.01, 100), st.integers(0, 99))
def test_a_partition_gives_every_row_to_exactly_one_client(rows, clients, alpha, seed):
    rng = np.random.default_rng(seed)
    even, skewed = partition.iid(rows, clients, rng), partition.dirichlet(rng.integers(0, 5, rows), clients, alpha, rng)
    for parts in (even, skewed):
        assert len(parts) == clients
        assert sorted(np.concatenate(parts)) == list(range(rows))
    assert max(map(len, even)) - min(map(len, even)) <= 1


def test_a_small_alpha_gives_each_class_to_few_clients():
    labels = np.arange(2000) % 10

    def classes_held(alpha):
        return np.mean([len(set(labels[p])) for p in partition.dirichlet(labels, 10, alpha, np.random.default_rng(0))])

    assert classes_held(0.01) < 3 < 9 < classes_held(100)


def test_test_transfer_and_clients_rows_do_not_overlap():
    source = open_source(parse({"strategy": "purge", "data.limit": 300}))
    survey = source.survey()
    groups = [source.client_data(client, survey.schema).train for client in survey.clients]
    groups += [source.test(survey.schema), source.transfer(survey.schema)]
    assert sorted(int(name) for rows in groups for name in rows.ids) == list(range(300))
    assert len(groups[-2]) == 60


def test_a_split_file_that_has_changed_is_refused(load, write, patients):
    schema = load(write("a.csv", patients()))[0]
    with pytest.raises(Refused, match="has changed since training"):
        open_source(parse({"data.source": str(write("a.csv", patients(seed=1)))})).client_data("0", schema)


def test_file_names_are_client_ids_as_text_and_clutter_is_ignored(load, write, patients, tmp_path):
    for name in AWKWARD:
        write(f"sites/{unicodedata.normalize('NFD', name)}.csv", patients())
    for clutter in (".DS_Store", "README.md", "Thumbs.db", "._007.csv", "~$007.csv", "notes.txt", "docs/map.png"):
        write(f"sites/{clutter}", "junk")
    assert list(load(tmp_path / "sites")[1]) == sorted(AWKWARD)


def test_awkward_client_ids_labels_and_record_ids_stay_text(train, write, patients, tmp_path):
    owners, (header, *rows) = [*AWKWARD, "../x"], patients(120)
    rows = [[*row[:3], f"={row[3]}", owners[n % 6], f"@{n}"] for n, row in enumerate(rows)]
    path = write("all.csv", [[*header, "site", "record"], *rows])
    run = train(tmp_path / "in" / "run", data__source=path, data__partition="site", data__id_column="record", rounds=3)
    assert [column.name for column in run.folder.config.data.columns] == header[:3]
    run.forget(["../x", "007"])
    assert run.status().clients == {name: "forgotten" if name in ("../x", "007") else "active" for name in owners}
    assert sorted(path.name for path in (*tmp_path.iterdir(), *run.path.parent.iterdir())) == ["all.csv", "in", "run"]
    run.predict(path, out=tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        header, first, *_ = csv.reader(file)
    assert header == ["id", "prediction", "'=ill", "'=well"]
    assert first[0] == "'@0"
    assert first[1] in header[2:]


def test_splitting_by_a_column_gives_each_owner_its_own_rows_and_takes_no_transfer_rows(load, write, patients):
    path, rows = write("a.csv", patients()), patients()[1:]
    for ward, own in load(path, partition="ward")[1].items():
        assert own.ids.tolist() == [str(number) for number, row in enumerate(rows) if row[2] == ward]
    source = open_source(parse({"data.source": str(path), "data.partition": "ward", "strategy": "purge"}))
    assert source.transfer(source.survey().schema) is None


def test_two_files_for_one_client_and_a_folder_with_no_data_are_refused(load, write, patients, tmp_path):
    write("sites/README.md", "none yet")
    with pytest.raises(Refused, match="holds no data"):
        load(tmp_path / "sites")
    write("sites/a.csv", patients())
    write("sites/a.tsv", patients(), "\t")
    with pytest.raises(Refused, match='both be client "a"'):
        load(tmp_path / "sites")


def test_a_client_with_only_a_header_has_no_data_and_one_called_test_is_a_client(load, write, patients, tmp_path):
    for name, count in {"a": 40, "b": 0, "test": 20}.items():
        write(f"sites/{name}.csv", patients(count))
    assert {client: len(rows) for client, rows in load(tmp_path / "sites")[1].items()} == {"a": 40, "b": 0, "test": 20}


def test_a_function_s_rows_are_the_same_each_time_though_it_draws_at_random(load, write):
    write("mine.py", DATASETS)
    first, again = (load("mine:load", clients=2)[1] for _ in range(2))
    assert torch.equal(first["1"].x, again["1"].x)
    assert not torch.equal(first["0"].x, first["1"].x)


def test_a_function_may_name_its_rows_number_its_clients_and_give_a_test_set(load, write):
    write("mine.py", DATASETS)
    schema, rows = load("mine:named", clients=3)
    assert (schema.classes, rows["2"].ids.tolist(), rows["2"].x[0, 0]) == (("a", "b"), ["r0", "r1", "r2", "r3"], 2.5)
    assert len(load("mine:pair", test_share=0.5)[1]["0"]) == 40


@pytest.mark.parametrize(
    ("name", "message"), [("ragged", "item 1 has shape"), ("broken", "the disk is gone"), ("no", "cannot load")]
)
def test_a_function_that_fails_is_refused(name, message, load, write):
    write("mine.py", DATASETS)
    with pytest.raises(Refused, match=message):
        load(f"mine:{name}")


def test_a_client_s_data_is_loaded_twice_by_the_survey_and_once_by_its_worker_not_once_a_round(train, write, tmp_path):
    write("mine.py", DATASETS)
    run = train(data__source="mine:load", data__clients=3, rounds=8)
    assert (tmp_path / "calls").read_text().split().count("2") == 3
    run.forget("1", method="retrain")
    assert run.model_sha256 == train(data__source="mine:load", data__clients=3, rounds=8, exclude="1").model_sha256


def test_flower_datasets_give_what_the_same_files_give(load, write, patients, tmp_path):
    pytest.importorskip("datasets")
    write("set/train.csv", patients())
    write("set/test.csv", patients(10, 1))
    through_flower = load(f"flwr:{tmp_path / 'set'}", test_share=0.5)[1]["0"]
    assert torch.equal(through_flower.x, load(tmp_path / "set")[1]["0"].x)


def test_links_that_lead_round_in_circles_are_passed_over(train, client_files):
    folder = client_files("a", "b")
    (folder / "old").mkdir()
    for name in "xyz":
        (folder / "old" / name).symlink_to(folder / "old")
    assert list(train(data__source=folder, rounds=1).status().clients) == ["a", "b"]
