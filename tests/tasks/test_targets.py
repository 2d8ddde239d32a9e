"""The forms that targets come in, and those that are refused."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_diabetes
from torch import nn

from fedunlearn import Refused
from fedunlearn.core.schema import Column, Schema
from fedunlearn.core.task import task_of
from fedunlearn.data import encoding, files
from fedunlearn.data.datasets import Reader
from fedunlearn.models import adapting
from fedunlearn.settings.loading import parse

MASK = np.array([[0, 0, 7], [0, 7, 7]], np.uint8)


def load(source, task="", **data):
    settings = parse({"task": task} | {f"data.{key}": value for key, value in data.items()})
    table = (
        Reader("set", source, settings).table() if isinstance(source, list) else files.read(source, settings.data).rows
    )
    encoding.refuse_doubts([table], settings)
    schema = encoding.agree([("a", encoding.describe(table, settings, [table]))], settings)
    return schema, encoding.encode(table, schema).y


@pytest.mark.parametrize(
    ("name", "make", "task"),
    [
        ("label", lambda rng: rng.geometric(0.2, 400), "regression"),
        ("label", lambda rng: load_diabetes().target, "regression"),
        ("length_of_stay", lambda rng: rng.integers(1, 6, 50), "regression"),
        ("label", lambda rng: rng.integers(6, size=50) / 2, "regression"),
        ("label", lambda rng: ["a|b", "a", "b"], "multi-label"),
        ("label", lambda rng: ["a; b", "a", "b"], "multi-label"),
    ],
)
def test_labels_that_look_like_another_tasks_are_refused_until_the_task_is_stated(write, rng, name, make, task):
    y = make(rng)
    path = write("rows.csv", x=rng.normal(size=len(y)), **{name: y})
    with pytest.raises(Refused, match=f'task = "{task}", or task = "classification"'):
        load(path, label=name)
    assert len(load(path, "classification", label=name)[0].classes) == len(set(y))


@pytest.mark.parametrize(("classes", "alpha", "rows"), [(100, 1e3, 300), (100, 0.1, 500), (62, 1, 2000), (10, 0.1, 90)])
def test_numbered_classes_are_not_taken_for_counts_however_uneven(write, rng, classes, alpha, rows):
    for _ in range(5):
        y = rng.choice(classes, rows, p=rng.dirichlet([alpha] * classes))
        assert load(write("rows.csv", x=rng.normal(size=rows), label=y))[0].classes == tuple(np.unique(y))


def test_a_run_goes_on_when_its_task_is_stated_and_not_under_another(run, train):
    assert train(out=run.path, task="classification").status().model_sha256 == run.status().model_sha256
    with pytest.raises(Refused, match="other settings: task"):
        train(out=run.path, task="regression")


def test_several_labels_mean_the_same_in_every_form(write, tmp_path):
    x, flags = [0.5, 1.5, 2.5], [[1, 1], [0, 1], [0, 0]]
    for name, cells in (("words", [["b", "a"], ["b"], []]), ("numbers", [[1, 0], [1], []]), ("flags", flags)):
        lines = (json.dumps({"x": each, "label": own}) for each, own in zip(x, cells, strict=True))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    np.savez(tmp_path / "flags.npz", x=x, y=np.array(flags, bool))
    columns = write("columns.csv", b=["Yes", "TRUE", "no"], x=x, A=[1.0, 0, 0])
    for source, label in (
        *((path, "") for path in (*tmp_path.glob("*.jsonl"), tmp_path / "flags.npz")),
        (write("cells.csv", x=x, label=["b | a", "b", ""]), ""),
        *((columns, label) for label in (["b", "a"], "a, b", '["a", "b"]')),
        ([(torch.ones(1), torch.tensor(own)) for own in flags], ""),
    ):
        schema, y = load(source, "multi-label", label=label)
        assert y.tolist() == flags and np.prod(schema.shape) == 1, source
    with pytest.raises(Refused, match='set task = "multi-label"'):
        load(tmp_path / "flags.npz")


def test_targets_are_read_with_their_files_decimal_mark(write):
    path = write("rows.csv", ";", x=["0,5", "1,25"], price=["250.000", "1.200"], days=["2,5", "3"])
    schema, y = load(path, "regression", label="price,days")
    assert [column.name for column in schema.targets] == ["price", "days"] and y.tolist() == [[250_000, 2.5], [1200, 3]]


@pytest.mark.parametrize(
    ("task", "cells", "label", "message"),
    [
        ("regression", ["1", "", "3"], "y", r"row 1 \(counting from 0\) has no finite number"),
        ("regression", ["1", "3", "long"], "y", r"row 2 \(counting from 0\) has text"),
        ("multi-label", ["1", "0", "2"], "y,z", r'row 2 \(counting from 0\) has neither 0 nor 1 for the label "y"'),
        ("multi-label", ["a|b", "nan", "b"], "y", r"row 1 \(counting from 0\) has NaN"),
        ("multi-label", ["a;b", "a", "b"], "y", "another mark"),
        ("multi-label", ["1", "0", "1"], "y,zz", 'no column "zz"'),
        ("segmentation", ["1", "0", "1"], "y", "has no masks"),
    ],
)
def test_a_bad_target_is_refused_with_its_place(write, task, cells, label, message):
    with pytest.raises(Refused, match=message):
        load(write("rows.csv", x=[0.5, 1.5, 2.5], y=cells, z=[0, 1, 1]), task, label=label)


@pytest.mark.parametrize("task", ["regression", "segmentation"])
def test_a_source_with_no_rows_is_refused(train, tmp_path, task):
    np.savez(tmp_path / "none.npz", x=np.zeros((0, 4, 4)), y=np.zeros((0, 4, 4)))
    with pytest.raises(Refused, match="no rows"):
        train(task=task, data__source=tmp_path / "none.npz")


def test_masks_mean_the_same_in_every_form(write, tmp_path):
    image, large = Image.fromarray(30 * MASK), Image.fromarray(MASK.repeat(2, 0).repeat(2, 1))
    palette = large.convert("P")
    palette.putpalette([255, 0, 0] * 8)
    for name, picture in {"images/a.jpg": image, "masks/a.png": palette}.items():
        (tmp_path / "set" / name).parent.mkdir(parents=True)
        picture.save(tmp_path / "set" / name)
    large.convert("RGB").save(stored := io.BytesIO(), "PNG")
    cells = {
        "image": [{"bytes": (tmp_path / "set/images/a.jpg").read_bytes()}],
        "label": [{"bytes": stored.getvalue()}],
    }
    pq.write_table(pa.table(cells), tmp_path / "set.parquet")
    np.savez(tmp_path / "set.npz", x=MASK[None], y=MASK[None, ..., None].astype(float))
    listed = write("list.csv", file=["set/images/a.jpg"], label=["set/masks/a.png"])
    for source in (tmp_path / "set", tmp_path / "set.parquet", tmp_path / "set.npz", listed):
        schema, y = load(source, "segmentation")
        assert schema.classes == (0, 7) and y.tolist() == [(MASK // 7).tolist()], source
    assert load([{"image": image, "mask": large}], "segmentation", shape="1,2,3")[1].tolist() == y.tolist()
    with pytest.raises(Refused, match='set task = "segmentation"'):
        load(tmp_path / "set")
    for x, mask, message in ((MASK, MASK.T, "its image needs"), (MASK, MASK / 9, "whole numbers")):
        with pytest.raises(Refused, match=message):
            load([(x, mask)], "segmentation")
    image.save(tmp_path / "set/images/b.png")
    with pytest.raises(Refused, match=r"b\.png has no mask"):
        load(tmp_path / "set", "segmentation")


def test_a_users_model_may_end_as_is_usual_for_its_task():
    def adapted(name, x, *layers, **outputs):
        task = task_of(Schema(task=name, shape=x.shape[1:], kind="float", **{"classes": ()} | outputs))
        own = (model := nn.Sequential(*layers))(x)
        adapting.adapt(model, x, task)
        return own, task.predictions(model(x))

    x, images, one = torch.rand(2, 4), torch.rand(2, 1, 4, 4), {"targets": [Column(name="y", role="number")]}
    assert torch.allclose(*adapted("regression", x, nn.Linear(4, 1), nn.Flatten(0), **one))
    assert torch.allclose(*adapted("multi-label", x, nn.Linear(4, 2), nn.Sigmoid(), classes=(0, 1)))
    own, ours = adapted("segmentation", images, nn.Conv2d(1, 1, 1), nn.Sigmoid(), classes=(0, 1))
    assert torch.allclose(own, ours[:, 1:])
    with pytest.raises(adapting.Misfit, match="ends in a sigmoid"):
        adapted("regression", x, nn.Linear(4, 1), nn.Sigmoid(), **one)
    with pytest.raises(adapting.Misfit, match="need logits of shape"):
        adapted("multi-label", x, nn.Linear(4, 1), classes=(0, 1))
