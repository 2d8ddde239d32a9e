"""Exported folders, run where FedUnlearn cannot be imported."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fedunlearn
from fedunlearn import Refused, standalone
from fedunlearn.serving.exporting import placing
from fedunlearn.standalone.predictor import Predictor
from tests.hospitals import PURGE, Hospitals, files_with
from tests.stored.archives import HERE, extract

ALONE = """
import json, runpy, sys

for name in "fedunlearn model flwr ray pydantic safetensors sklearn scipy typer transformers".split():
    sys.modules[name] = None
for folder, *arguments in json.loads(sys.argv[1]):
    for name in [name for name in sys.modules if name.startswith("standalone")]:
        del sys.modules[name]
    sys.path.insert(0, folder)
    sys.argv[1:] = arguments
    runpy.run_path(f"{folder}/predict.py", run_name="__main__")
"""
"""Runs several exports' scripts in one process, as starting torch takes long."""
UNTIDY = "\ufeffWard;;;\r\nPatient;WARD;Pressure ;age\r\n=p1;a;120,5;61,0\r\np2;unseen;;48,5\r\np3;;n/a;70\r\n"
MODELS = """
import torch
from torch import nn

@torch.library.custom_op("mine::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x

double.register_fake(torch.empty_like)

class Custom(nn.Sequential):
    def forward(self, x):
        return super().forward(double(x))

class Branching(nn.Sequential):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)

class Counting(nn.Sequential):
    def forward(self, x):
        return super().forward(x if len(x) > 1 else -x)

custom, branching, counting = (
    lambda kind=kind: kind(nn.Flatten(), nn.Linear(64, 10)) for kind in (Custom, Branching, Counting)
)
"""


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


@pytest.fixture
def photos(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(12):
        path = tmp_path / "photos" / ("cat", "dog")[number % 2] / f"{number}.{('png', 'jpg', 'bmp')[number % 3]}"
        path.parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(rng.integers(0, 256, (9 + number, 30 - number, 3), np.uint8))
        image.convert("L" if number % 4 else "RGB").save(path)
    return {"data__source": "photos", "data__clients": 2, "data__partition": "iid", "rounds": 1}


@pytest.fixture
def reviews(tmp_path):
    rows = (f"It was {('awful', 'superb')[n % 2]} {'very ' * (n % 5)},{('bad', 'good')[n % 2]}" for n in range(40))
    (tmp_path / "reviews.csv").write_text("\n".join(["text,label", *rows]))
    return {"data__source": "reviews.csv", "data__clients": 2, "data__partition": "iid", "rounds": 2}


def test_without_fedunlearn_a_table_text_and_images_get_the_answers_of_predict(photos, reviews, train, tmp_path):
    table = Hospitals(tmp_path / "project", ids=True).train(rounds=2)
    table.forget("a", method="fedup")
    (tmp_path / "untidy.csv").write_bytes(UNTIDY.encode())
    runs = {"untidy.csv": table, "reviews.csv": train(**reviews), "photos": train(model__name="cnn", **photos)}
    calls = []
    for name, run in runs.items():
        run.export(folder := tmp_path / f"{run.status().run}")
        run.predict(tmp_path / name, folder.with_suffix(".wanted.csv"))
        calls.append([str(folder), name, "--out", str(folder.with_suffix(".csv"))])
        about = json.loads((folder / "export.json").read_text())
        assert (about["run"], about["model_sha256"]) == (run.status().run, run.model_sha256)
        assert run.model_sha256 in (folder / "README.md").read_text()
        for secret in (str(tmp_path), str(Path(fedunlearn.__file__).parent), sys.prefix, "b-p1", "PRIVATE KEY"):
            assert files_with(secret, folder) == []
        for source in Path(standalone.__file__).parent.glob("*.py"):
            assert (folder / "standalone" / source.name).read_bytes() == source.read_bytes()
    calls.append([calls[0][0], "--row", "61,0;120,5;a"])
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [sys.executable, "-c", ALONE, json.dumps(calls)]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for folder, *_ in calls[:3]:
        (header, *rows), (names, *wanted) = (read_csv(Path(folder + end)) for end in (".csv", ".wanted.csv"))
        assert header == names and [row[:-2] for row in rows] == [row[:-2] for row in wanted] and len(rows) > 2
        assert np.allclose(*(np.array([row[-2:] for row in each], float) for each in (rows, wanted)), atol=1e-6)
    label, *probabilities = done.stdout.splitlines()[1].split(",")
    first = read_csv(Path(calls[0][0] + ".wanted.csv"))[1]
    assert first[:2] == ["'=p1", label] and np.allclose(np.array(probabilities, float), np.array(first[2:], float))


def test_an_ensemble_takes_records_columns_and_rows(tmp_path):
    run = Hospitals(tmp_path / "project").train(**PURGE)
    run.export(tmp_path / "export")
    model, wanted = Predictor(tmp_path / "export"), run.predict({"age": [61.0], "pressure": [1234.0], "ward": ["B"]})
    for answers in (
        model.predict({"ward": "b", "Age": 61, "pressure": "1234"}),
        model.predict_csv("ward,age,pressure\nB,61,1234\n"),
        Predictor(tmp_path / "export", decimal=",").predict_csv("61;1.234;B"),
    ):
        assert np.allclose(answers.probabilities, wanted, atol=1e-6)
        assert answers.labels == [("no", "yes")[wanted.argmax()]]
    assert model.predict_csv("age,pressure,ward\n\n,,").probabilities.shape == (0, 2)
    with pytest.raises(Refused, match="takes age, pressure, ward"):
        model.predict_csv("61,B")
    (tmp_path / "export/model.pt2").write_bytes(b"cut short")
    with pytest.raises(Refused, match="not the file that was exported"):
        Predictor(tmp_path / "export")


def test_a_stored_run_keeps_its_encoder_and_its_hidden_class(tmp_path):
    extract(HERE / "projects-1/named-rows-erased-and-suppressions.tar.xz", tmp_path)
    run = fedunlearn.train(tmp_path / "experiment.toml", out=tmp_path / "run")
    run.export(tmp_path / "export")
    model, file = Predictor(tmp_path / "export"), tmp_path / "data/a.csv"
    assert model.schema.encoder_version == 1 and not model.predict(file).probabilities[:, -1].any()
    assert np.allclose(model.predict(file).probabilities, run.predict(file), atol=1e-6)


@pytest.mark.parametrize("kind", ["text", "images"])
def test_a_hugging_face_model_needs_only_its_folder(kind, photos, reviews, train, tmp_path):
    transformers = pytest.importorskip("transformers")
    base, words = tmp_path / "base", ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "very", "awful", "superb"]
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    sizes["initializer_range"] = 0.5  # so that the adapters have much to change
    torch.manual_seed(0)
    if kind == "text":
        transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(base)
        transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(base)
        settings, x = reviews, torch.tensor([[2, 6, 3]])
    else:
        transformers.ViTModel(transformers.ViTConfig(image_size=16, patch_size=8, **sizes)).save_pretrained(base)
        (base / "preprocessor_config.json").write_text('{"size": 16}')
        settings, x = photos, torch.rand(1, 3, 16, 16)
    run, data = train(model__name=f"hf:{base}", model__tune="adapters", **settings), tmp_path / settings["data__source"]
    run.export(folder := tmp_path / "export")
    wanted, tuned = run.predict(data), run.model().encoder.body(x).last_hidden_state
    assert not transformers.AutoModel.from_pretrained(base)(x).last_hidden_state.allclose(tuned, atol=1e-3)
    base.rename(tmp_path / "gone")
    assert transformers.AutoModel.from_pretrained(folder)(x).last_hidden_state.allclose(tuned, atol=1e-5)
    assert np.allclose(Predictor(folder).predict(data).probabilities, wanted, atol=1e-5)
    assert files_with(str(tmp_path), folder) == []


@pytest.mark.parametrize(
    ("name", "cause"), [("branching", "cannot trace"), ("custom", "mine.double"), ("counting", "cannot write")]
)
def test_a_model_that_would_not_run_alone_is_refused_and_leaves_nothing(name, cause, train, tmp_path):
    (tmp_path / "mine.py").write_text(MODELS)
    run = train(model__name=f"mine:{name}", rounds=1, data__limit=100)
    (tmp_path / "out").mkdir()
    with pytest.raises(Refused, match=cause):
        run.export(tmp_path / "out/export")
    assert list((tmp_path / "out").iterdir()) == []


def test_only_an_untouched_export_is_replaced(run, tmp_path, snapshot):
    run.export(f"{tmp_path}/v1.0/")
    run.forget("1")
    run.export(folder := tmp_path / "v1.0")
    assert Predictor(folder).model_sha256 == run.model_sha256
    assert [copy.place for version in run.history().versions for copy in version.copies] == [str(folder)] * 2
    for name, cause in {"standalone/notes.txt": "other files", "README.md": "has been changed"}.items():
        (folder / name).write_text("mine")
        before = snapshot(tmp_path)
        with pytest.raises(Refused, match=cause):
            run.export(folder)
        assert snapshot(tmp_path) == before
        (folder / name).unlink()
    for place, cause in {run.path: "other files", run.path / "store/x": "run's own", tmp_path / "a/b": "no fo"}.items():
        with pytest.raises(Refused, match=cause):
            run.export(place)


def test_an_export_in_the_run_folder_goes_at_an_erasure_even_one_that_overtakes_it(run, monkeypatch):
    run.export(run.path / "kept")
    (run.path / "kept").rename(run.path / "renamed")
    (run.path / "renamed/notes.txt").write_text("mine")
    before = {path.name for path in run.path.iterdir()}
    monkeypatch.setattr(placing, "sync", lambda _: fedunlearn.Run(run.path).forget("1"))
    with pytest.raises(Refused, match="an erasure has just replaced the model"):
        run.export(run.path / "late")
    assert [path.name for path in (run.path / "renamed").iterdir()] == ["notes.txt"]
    assert {path.name for path in run.path.iterdir()} == before
    assert "holds 1 file" in run.status().requests[0].qualifications[-1]
