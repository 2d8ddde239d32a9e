"""Rows that would not fit in memory are read a batch at a time, with the same results."""

import os
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from fedunlearn import Refused
from fedunlearn.core import lazy
from fedunlearn.standalone import resources

OWN = """
import pathlib, numpy as np
from PIL import Image
from torch import nn

class Files:
    def __init__(self, client):
        self.paths = sorted(pathlib.Path(__file__).parent.glob(f"sites/{client}/*/*.bmp"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, n):
        return np.asarray(Image.open(self.paths[n])).transpose(2, 0, 1), self.paths[n].parent.name

def small():
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 2))
"""


@pytest.fixture
def sites(tmp_path, write):
    def sites(count, side):
        rng = np.random.default_rng(0)
        for number in range(count):
            path = tmp_path / "sites" / str(number % 3) / ("dark", "light")[number % 2] / f"{number}.bmp"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(0, 128, (side, side, 3), np.uint8) + 127 * (number % 2)).save(path)
        write("own.py", OWN)
        return {"model__name": "own:small", "data__clients": 3, "data__limit": 0, "workers": 1, "rounds": 2}

    return sites


@pytest.fixture
def no_room(monkeypatch):
    return lambda: monkeypatch.setattr(resources, "room_for_rows", lambda: 0)


@pytest.mark.parametrize("source", ["sites", "sites/0", "own:Files"])
def test_reading_by_batches_changes_no_byte_of_any_result(source, sites, train, no_room, tmp_path):
    settings = sites(120, 8) | {"data__source": source, "data__partition": "iid"}

    def results(run):
        found = [run.model_sha256, run.status().accuracy]
        for request in ({"client": "1", "method": "retrain"}, {"client": "2"}, {"label": "dark"}):
            run.forget(**request)
            found += [run.model_sha256, run.predict(tmp_path / "sites" / "0").tobytes()]
        return found

    wanted, begun = results(train(**settings)), train(**settings)
    no_room()
    assert results(train(**settings)) == results(begun) == wanted


def test_a_run_that_is_read_by_batches_can_be_audited(sites, train, no_room):
    no_room()
    run = train(**sites(120, 8), data__source="sites")
    run.forget("1", method="retrain")
    assert run.audit()


@pytest.mark.parametrize("source", ["sites", "own:Files"])
def test_training_holds_under_a_tenth_of_a_large_folder(source, sites, train, monkeypatch):
    """NumPy reports its arrays to `tracemalloc`, and every row passes through one."""
    settings, size = sites(2400, 128) | {"data__source": source, "rounds": 1, "local__epochs": 1}, 2400 * 3 * 128**2 * 4
    train(**settings | {"data__limit": 20})  # so that imports are not counted
    monkeypatch.setattr(resources, "memory", lambda: size // 10)
    tracemalloc.start()
    try:
        run = train(**settings, data__test_share=0.02)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < size // 10 and run.status().accuracy > 0.9


@pytest.mark.parametrize("source", ["sites", "sites/0"])
def test_a_broken_image_is_still_refused_before_the_run_is_made(source, sites, train, no_room, tmp_path):
    settings, broken = sites(600, 8), tmp_path / "sites/0/light/597.bmp"
    broken.write_bytes(broken.read_bytes()[:80])
    no_room()
    with pytest.raises(Refused, match=r"597\.bmp cannot be read"):
        train(tmp_path / "new", **settings, data__source=source)
    assert not (tmp_path / "new").exists()


def test_an_image_that_changes_after_it_was_indexed_is_not_read(sites, load, no_room, tmp_path):
    sites(12, 8)
    no_room()
    x = load(tmp_path / "sites")[1]["0"].x
    os.utime(tmp_path / "sites/0/dark/6.bmp", (0, 0))
    assert len(x[:1]) == 1
    with pytest.raises(Refused, match=r"6\.bmp has changed"):
        x[:]


def test_joined_inputs_are_read_in_the_order_asked_for(sites, load, no_room, tmp_path):
    sites(12, 8)
    held = [rows.x for rows in load(tmp_path / "sites")[1].values()]
    no_room()
    first, _, last = (rows.x for rows in load(tmp_path / "sites")[1].values())
    order = np.array([9, 0, 5, 11, 2, 4])
    assert lazy.concatenate([first, held[1], last])[order].equal(lazy.concatenate(held)[order])
