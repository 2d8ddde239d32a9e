"""A user's own Dataset: which member is which, which rows a loader has, and augmentation."""

import sys
from types import ModuleType

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data

from fedunlearn import Refused
from fedunlearn.data.sources import open_source
from fedunlearn.settings.loading import parse

X, Y, N = torch.arange(120.0).view(30, 4), torch.arange(30) % 3, torch.arange(30)
WHOLE = data.TensorDataset(X, Y)
SAMPLED = """
import torch
from torch.utils import data

def load(client: int):
    everyone = data.TensorDataset(torch.arange(60.0)[:, None] / 60, torch.arange(60) // 20)
    return data.DataLoader(everyone, sampler=data.SubsetRandomSampler(range(20 * client, 20 * client + 20)))
"""
AUGMENTED = """
import json, pathlib, random
import numpy as np, torch

HERE = pathlib.Path(__file__).parent

class Noisy(torch.utils.data.Dataset):
    def __init__(self, client):
        order = HERE / f"order {client}"
        self.rows = json.loads(order.read_text()) if order.exists() else range(20)
        self.x = torch.randn(20, 80, generator=torch.Generator().manual_seed(client))
        self.x[:, 0] = 100 * client + torch.arange(20)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        x = self.x[self.rows[index]].clone()
        x[1:4] = torch.tensor([torch.rand(()), np.random.rand(), random.random()])
        return x / 128, self.rows[index] % 2

def load(client: int):
    return Noisy(client)

def watch(model, batches, local):
    with open(HERE / "seen", "a") as seen:
        for _ in range(2):
            for x, y in batches:
                for row in (128 * x[:, :4]).tolist():
                    print(*row, file=seen)
    return 1.0
"""


@pytest.fixture
def rows_of(load, monkeypatch):
    """The training rows of a function that returns what `make` does."""

    def rows_of(make, **settings):
        module = ModuleType("given")
        module.load = lambda client: make()
        monkeypatch.setitem(sys.modules, "given", module)
        return load("given:load", **settings)[1]["0"]

    return rows_of


@pytest.mark.parametrize(
    ("items", "message", "settings"),
    [
        (data.TensorDataset(X, N % 2, Y), "may be the label", {"label": "3", "features": "1"}),
        (data.TensorDataset(X, N, Y), "may be the label", {"label": "3", "id_column": "2"}),
        (data.TensorDataset(X, Y, N / 7), "may be the label, a weight", {"ignore": "3"}),
        (data.TensorDataset(N, X, Y), 'member "2" is taken for the label', {"label": "3", "id_column": "1"}),
        (data.TensorDataset(Y, X), 'member "2" is taken for the label', {"label": "1"}),
        (data.TensorDataset(X, X > 9, Y), "a model takes one input", {"label": "3", "ignore": "2"}),
        (data.TensorDataset(X, N, Y, N), "items of 4 members", {"label": "3", "features": "1"}),
        ([{"x": x, "fine": y} for x, y in WHOLE], "no one label", {"label": "fine"}),
        ([{"x": x, "label": 0, "target": y} for x, y in WHOLE], "no one label", {"label": "target", "features": "x"}),
        (
            [{"x": x, "mask": x > 9, "labels": y} for x, y in WHOLE],
            r"2 inputs in an item \(x, mask\)",
            {"features": "x"},
        ),
    ],
)
def test_an_item_in_doubt_is_refused_until_the_settings_say_which_member_is_which(items, message, settings, rows_of):
    with pytest.raises(Refused, match=message):
        rows_of(lambda: items)
    rows = rows_of(lambda: items, **settings)
    assert torch.equal(rows.x, X) and torch.equal(rows.y, Y)


@pytest.mark.parametrize(
    ("made", "message"),
    [
        ([((x[:1], x[1:]), y) for x, y in WHOLE], "a model takes one input"),
        ([((x, x), y) for x, y in WHOLE], "a model takes one input"),
        ([({"a": x, "b": x}, y) for x, y in WHOLE], "a model takes one input"),
        ([(n % 2, f"text {n}") for n in range(30)], "label differs in nearly every item"),
        (data.TensorDataset(X, torch.eye(3)[Y]), "not a one-hot vector"),
        ([(X[0], 0), (X[1].byte(), 1)], "item 1 holds uint8, but item 0 holds float32"),
        ((X, Y), "Wrap them in a TensorDataset"),
        ((WHOLE, WHOLE, WHOLE), "returned 3 Datasets"),
        ({"train": WHOLE}, "returned a dict"),
        (None, "returned a NoneType"),
        (data.DataLoader(WHOLE, sampler=data.WeightedRandomSampler([1] * 30, 30)), "WeightedRandomSampler does not"),
        (data.DataLoader(WHOLE, sampler=data.RandomSampler(WHOLE, num_samples=5)), "RandomSampler does not"),
        (data.DataLoader(WHOLE, sampler=data.DistributedSampler(WHOLE, 2, 0)), "DistributedSampler does not"),
        (data.DataLoader(WHOLE, batch_sampler=[[1, 2], [3]]), "list does not name one fixed set"),
        (data.DataLoader(WHOLE, collate_fn=list), "collate_fn"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused_with_its_cause(made, message, rows_of):
    with pytest.raises(Refused, match=message):
        rows_of(lambda: made)


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"shuffle": True, "batch_size": 7, "drop_last": True}, list(range(30))),
        ({"sampler": data.SubsetRandomSampler(range(4, 9))}, [4, 5, 6, 7, 8]),
        ({"sampler": data.SubsetRandomSampler(torch.tensor([9, 2, 4]))}, [9, 2, 4]),
        ({"sampler": np.array([9, 2, 2, 4])}, [9, 2, 4]),
        ({"sampler": data.SequentialSampler(range(3))}, [0, 1, 2]),
        ({"batch_sampler": data.BatchSampler(data.SubsetRandomSampler([5, 6, 7]), 2, False)}, [5, 6, 7]),
    ],
)
def test_a_client_has_the_rows_of_its_loader_s_sampler_and_no_others(options, wanted, rows_of):
    assert torch.equal(rows_of(lambda: data.DataLoader(WHOLE, **options)).x, X[wanted])


def test_erasing_a_client_that_a_sampler_makes_takes_its_rows_away(train, write):
    write("mine.py", SAMPLED)
    run = train(data__source="mine:load", data__clients=3, rounds=2)
    assert run.folder.config.data.classes == (0, 1, 2)
    run.forget("2", method="retrain")
    assert run.folder.config.data.classes == (0, 1)


def test_other_kinds_of_input_are_converted(rows_of):
    assert torch.equal(rows_of(lambda: data.TensorDataset(X.bfloat16(), Y)).x, X)
    assert torch.equal(rows_of(lambda: (list(WHOLE), list(WHOLE)[:3])).x, X)
    assert torch.equal(rows_of(lambda: data.Subset(data.Subset(WHOLE, [9, 4, 2]), [2, 0, 1])).x, X[[2, 9, 4]])
    assert torch.equal(rows_of(lambda: (item for item in WHOLE)).x, X)
    palette = [(Image.new("RGB", (6, 5), "red").convert("P"), n) for n in range(2)]
    assert rows_of(lambda: palette).x.mean((0, 1, 2)).tolist() == [1, 0, 0]


def test_rows_of_unequal_size_take_the_stated_shape(rows_of):
    ids, photos = [([7, 8], 0), ([9], 1)], [(Image.new("L", (n + 5, 9), 255), n) for n in range(2)]
    for items in (ids, photos):
        with pytest.raises(Refused, match=r"item 1 has shape .* set data\.shape"):
            rows_of(lambda items=items: items)
    assert rows_of(lambda: ids, shape=3).x.tolist() == [[7, 8, 0], [9, 0, 0]]
    assert rows_of(lambda: [(torch.ones(n + 1, 2), n) for n in range(2)], shape="3,2").x.sum((1, 2)).tolist() == [2, 4]
    assert torch.equal(rows_of(lambda: photos, shape="3,8,8").x, torch.ones(2, 3, 8, 8))
    with pytest.raises(Refused, match="item 1 has shape"):
        rows_of(lambda: ids, shape=1)


class Changing(data.Dataset):
    def __init__(self, change):
        self.x, self.change, self.rng = X.clone(), change, np.random.default_rng(0)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, n):
        return self.change(self, self.x[n], n % 2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: data.TensorDataset(X + np.random.default_rng().random(), Y), "different rows each time"),
        (lambda: Changing(lambda _, x, y: (x + np.random.default_rng().random(), y)), "different rows each time"),
        (lambda: Changing(lambda self, x, y: (x + self.rng.random(), y)), "different rows each time"),
        (lambda: Changing(lambda _, x, y: (x.add_(torch.rand(4)), y)), "different rows each time"),
        (lambda: Changing(lambda _, x, y: (x, (y + np.random.randint(2)) % 2)), "label at random"),
        (lambda: Changing(lambda _, x, y: (x[np.random.randint(3) :], y)), "shape at random"),
    ],
)
def test_rows_that_could_not_be_had_again_are_refused(make, message, rows_of):
    with pytest.raises(Refused, match=message):
        rows_of(make)


@pytest.fixture
def augmented(write):
    write("mine.py", AUGMENTED)
    return {"data__source": "mine:load", "data__clients": 3, "data__test_share": 0, "rounds": 2, "workers": 1}


def test_each_row_is_augmented_anew_in_each_epoch_whichever_other_rows_there_are(augmented, train, write, tmp_path):
    def seen(**settings):
        write("seen", "")
        train(**augmented, local__train="mine:watch", **settings)
        return np.loadtxt(tmp_path / "seen")

    everyone = seen()
    assert np.unique(everyone[:, 0], return_counts=True)[1].tolist() == [4] * 60
    assert len(np.unique(everyone[:, 1:], axis=0)) == 240
    assert all(len(np.unique(draws)) > 235 for draws in everyone[:, 1:].T)
    fewer = seen(exclude_samples=f"1:{write('rows.txt', '3')}")
    assert np.array_equal(fewer, everyone[everyone[:, 0] != 103]) and len(fewer) == 236


def test_augmented_rows_keep_their_identity_so_retraining_is_exact(augmented, train, write):
    wanted = train(**augmented, exclude="2", exclude_samples=f"1:{write('rows.txt', '3')}").model_sha256
    run = train(**augmented)
    run.forget("1", samples=["3"], method="retrain")
    write("order 1", str(list(range(20))[::-1]))
    assert run.forget("2", method="retrain").guarantee == "exact"
    assert run.model_sha256 == wanted


def test_augmentation_gives_the_same_bytes_in_other_processes(augmented, train, pooling):
    assert train(**augmented).model_sha256 == train(**augmented | {"workers": 2}).model_sha256


def test_a_purge_teacher_forgets_augmented_rows_exactly(augmented, train, write, tmp_path):
    np.save(tmp_path / "transfer.npy", np.random.default_rng(0).random((40, 80), np.float32))
    settings = {
        "strategy": "purge",
        "purge__transfer": "transfer.npy",
        "purge__students": 1,
        "purge__teacher_epochs": 2,
    }
    settings |= {key: value for key, value in augmented.items() if key != "rounds"}
    run = train(**settings)
    before = run.model_sha256
    run.forget("1", samples=["3"])
    assert before != run.model_sha256 == train(**settings, exclude_samples=f"1:{write('rows.txt', '3')}").model_sha256


def test_text_is_augmented_too(rows_of):
    rows = rows_of(lambda: Changing(lambda _, x, y: (f"word {np.random.randint(1000)}", y)))
    first, second = (rows.x.read(np.arange(2), np.uint64([seed, 5])) for seed in (1, 2))
    assert not torch.equal(first[0], second[0]) and torch.equal(first[1], second[1])


def test_an_older_run_keeps_the_rows_of_one_pass(augmented, load, tmp_path):
    schema = load("mine:load")[0].model_copy(update={"encoder_version": 2})
    source = open_source(parse({"data.source": "mine:load", "data.test-share": 0}), tmp_path)
    x = source.client_data("0", schema).train.x
    assert (128 * x[:2, 1:4]).flatten().tolist() == pytest.approx(
        [0.3248, 0.4974, 0.2245, 0.6187, 0.8003, 0.6911], abs=1e-4
    )
