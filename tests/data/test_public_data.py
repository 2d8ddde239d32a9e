"""Train, forget and predict on data sets as they are published. Full-size figures are in benchmarks/data_sets.py."""

from pathlib import Path

import pytest

from fedunlearn.data import files, labels

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist


@pytest.mark.parametrize(
    ("name", "model", "rows", "classes", "least"),
    [
        ("mnist.npz", "mlp", 1500, range(10), 0.7),
        (FASHION_MNIST, "mlp", 1500, range(10), 0.55),
        ("cifar10-18k", "cnn", 1000, range(10), 0.17),
        ("ag-news-7600.csv", "text", 3000, range(1, 5), 0.7),
    ],
)
def test_it_is_learnt_and_still_predicted_after_a_client_is_forgotten(
    name, model, rows, classes, least, shared_data, train
):
    if not (path := shared_data / name).exists():
        pytest.skip(f"{path} is not installed")
    run = train(data__source=path, data__limit=rows, data__partition="iid", rounds=5, model__name=model)
    before, config = run.model_sha256, run.folder.config
    run.forget("3")
    assert run.model_sha256 != before
    assert config.data.classes == tuple(classes)
    table = files.read_inputs(path, config.settings, config.data)
    truth = labels.positions(table, config.data)
    assert (run.predict(path).argmax(1) == truth)[-3000:].mean() > least
