import gzip
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from fedunlearn import Refused

X, Y = np.arange(6 * 4 * 5, dtype=np.uint8).reshape(6, 4, 5), np.array([3, 1, 3, 7, 1, 7], np.uint8)


@pytest.fixture
def npz(tmp_path):
    def npz(**arrays):
        np.savez(tmp_path / "a.npz", **arrays)
        return tmp_path / "a.npz"

    return npz


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


@pytest.mark.parametrize(
    ("stored", "received", "divisor"),
    [(np.uint8, torch.float32, 255), (np.float64, torch.float32, 1), (np.int32, torch.int64, 1)],
)
def test_arrays_reach_the_model_in_their_own_shape(stored, received, divisor, npz, load):
    schema, rows = load(npz(x=X.astype(stored), y=Y[:, None]))
    assert rows["0"].x.dtype == received
    assert np.allclose(rows["0"].x, X / divisor)
    assert [schema.classes[y] for y in rows["0"].y] == Y.tolist()


@pytest.mark.parametrize(
    ("y", "classes"), [(Y > 2, (0, 1)), (Y * 1.0, (1, 3, 7)), (np.array([b"b", b"a"] * 3), ("a", "b"))]
)
def test_labels_of_any_type_are_kept(y, classes, npz, load):
    assert load(npz(x=X, y=y))[0].classes == classes


def test_keras_s_test_split_is_not_trained_on_and_ids_name_rows(npz, load):
    rows = load(npz(x_train=X[:4], y_train=Y[:4], x_test=X[4:], y_test=Y[4:], id=list("abcd")), test_share=0.5)[1]
    assert rows["0"].ids.tolist() == list("abcd")


def test_an_npz_that_needs_pickle_is_refused_without_running_it(npz, load, tmp_path):
    class Trace:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(Refused, match="Pickle can run code"):
        load(npz(x=np.array([Trace()] * 6), y=Y))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": X, "y": Y}, "holds images, y"),
        ({"x": X}, "no labels"),
        ({"x": X, "y": Y[:5]}, "one value for each of the 6 rows"),
        ({"x": X, "y": np.eye(6)}, "one value for each of the 6 rows"),
        ({"x": X, "y": Y * 0}, "two classes or more"),
        ({"x": X, "y": np.where(Y == 7, np.nan, Y)}, "row 3 .* has no label"),
        ({"x": np.where(X == 47, np.nan, X), "y": Y}, r"a\.npz: row 2 .*column 7 is not a finite number"),
        ({"x": X, "y": Y, "id": Y}, 'record id "1" names 2 rows'),
    ],
)
def test_a_bad_npz_is_refused(arrays, message, npz, load):
    with pytest.raises(Refused, match=message):
        load(npz(**arrays))


@pytest.mark.parametrize(
    "name", ["a.npz", "a.parquet", "a.jsonl", "a-images-idx3-ubyte", "a-images-idx3-ubyte.gz", "a.xlsx"]
)
def test_a_file_that_is_not_what_its_name_says_is_refused(name, load, write):
    with pytest.raises(Refused, match=f"cannot read .*{name}"):
        load(write(name, "<html>Not found</html>"))


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress)])
def test_a_folder_of_idx_files_is_one_data_set_with_its_test_split(suffix, pack, load, tmp_path):
    for split, rows in {"train": slice(4), "t10k": slice(4, None)}.items():
        (tmp_path / f"{split}-images-idx3-ubyte{suffix}").write_bytes(pack(idx(X[rows])))
        (tmp_path / f"{split}-labels-idx1-ubyte{suffix}").write_bytes(pack(idx(Y[rows])))
    schema, rows = load(tmp_path, test_share=0.5)
    assert schema.classes == (1, 3, 7)
    assert np.allclose(rows["0"].x, X[:4] / 255)
    (tmp_path / f"train-images-idx3-ubyte{suffix}").write_bytes(pack(idx(X[:4])[:-1]))
    with pytest.raises(Refused, match="cut short"):
        load(tmp_path)


def test_shards_of_lists_in_the_hub_s_layout_are_joined_in_order(load, tmp_path):
    (tmp_path / "data").mkdir()
    for name, rows in {
        "train-00000-of-00002": [0, 1],
        "train-00001-of-00002": [2, 3],
        "test-00000-of-00001": [4],
    }.items():
        pq.write_table(pa.table({"v": (X[rows] / 2).tolist(), "label": Y[rows]}), tmp_path / "data" / f"{name}.parquet")
    rows = load(tmp_path)[1]["0"]
    assert np.array_equal(rows.x, X[:4] / 2)
    assert rows.ids.tolist() == ["0", "1", "2", "3"]
