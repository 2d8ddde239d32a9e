"""Erasing rows inside a client."""

import numpy as np
import pytest

import fedunlearn
from fedunlearn.data.sources import open_source
from fedunlearn.storage.rounds import RoundLog


def rows_of(run, client):
    return open_source(run.folder.settings).client_data(client, run.folder.config.data).train


def edit(path, keep=slice(None), more=0):
    """Keep some of a file's rows, in that order, and add new ones."""
    arrays = {name: array[keep] for name, array in np.load(path).items()}
    new = {"x": np.full((more, 4), 3, np.float32), "y": np.full(more, "sick"), "id": np.arange(more).astype(str)}
    np.savez(path, **{name: np.concatenate([array, new[name]]) for name, array in arrays.items()})


@pytest.fixture
def ids_file(tmp_path):
    def ids_file(*ids):
        (tmp_path / "rows.txt").write_text("\ufeff" + "".join(f" {row}\r\n\r\n" for row in ids))
        return tmp_path / "rows.txt"

    return ids_file


def test_a_correction_logs_the_clients_rounds_without_the_rows(run):
    rows = rows_of(run, "1")
    assert run.forget("1", samples=rows.ids[:20], replay=1).guarantee == "approximate"
    assert {RoundLog(run.folder).cohort(t)["1"].rows for t in range(1, 9)} == {len(rows) - 20}


def test_retrain_equals_a_fresh_run_without_the_rows_and_they_stay_out(run, train, cli, ids_file):
    file = ids_file(*rows_of(run, "1").ids[:20])
    receipt = cli("forget", run.path, "--client", "1", "--samples", file, "--method", "retrain", "--json")
    assert receipt["model_before"] != receipt["model_after"] == train(exclude_samples=f"1:{file}").model_sha256
    assert train(out=run.path, rounds=10).model_sha256 == train(exclude_samples=f"1:{file}", rounds=10).model_sha256


def test_erasing_all_of_a_clients_rows_equals_erasing_the_client(run, train):
    assert (
        run.forget("1", samples=rows_of(run, "1").ids, method="retrain").model_after == train(exclude="1").model_sha256
    )
    assert run.status().dropped_replies == []


def test_retraining_without_a_class_equals_a_fresh_run_without_it(run, train):
    assert run.forget(label=4, method="retrain").model_after == train(exclude_classes="4").model_sha256


def test_with_record_ids_a_site_may_delete_reorder_and_add_rows_first(train, client_files, ids_file):
    folder = client_files("a", "b", "c", ids=True)
    run = train(data__source=folder)
    reference = train(data__source=folder, exclude_samples=f"a:{ids_file('r0', 'r1', 'r2')}")
    edit(folder / "a.npz", slice(None, 2, -1), more=5)
    assert run.forget("a", samples=["r0", "r1", "r2"], method="retrain").model_after == reference.model_sha256
    train(out=run.path, data__source=folder, rounds=9)
    log = RoundLog(run.folder)
    assert log.cohort(9)["a"].rows > log.cohort(8)["a"].rows  # the new rows join from now on


def test_row_numbers_are_refused_once_the_file_has_changed(train, client_files):
    folder = client_files("a", "b")
    run = train(data__source=folder)
    edit(folder / "a.npz", slice(1, None))
    with pytest.raises(fedunlearn.Refused, match="has changed since training"):
        run.forget("a", samples=[5])
    assert run.status().requests == []


def test_numbered_rows_stay_forgotten_and_no_others_go_when_the_file_changes_later(train, client_files):
    folder = client_files("a", "b")
    runs = [train(data__source=folder) for _ in range(2)]
    for run in runs:
        run.forget("a", samples=[0, 1, 2, 3])
    expected = train(out=runs[0].path, data__source=folder, rounds=10).model_sha256
    edit(folder / "a.npz", slice(None, 1, -1))  # two of them deleted, and every other row moved
    assert train(out=runs[1].path, data__source=folder, rounds=10).model_sha256 == expected


def test_a_row_that_is_not_the_clients_is_refused(run):
    for row in (rows_of(run, "2").ids[0], 10**6, -1):
        with pytest.raises(fedunlearn.NotFound, match=f'no row "{row}"'):
            run.forget("1", samples=[rows_of(run, "1").ids[0], row])
    assert run.status().requests == []
