"""Data sets that are named, not files: scikit-learn's digits, and those on the Hugging Face hub, by Flower's names."""

from importlib.metadata import distribution

import numpy as np

from fedunlearn.core.schema import listing
from fedunlearn.data.folders import TEST_SPLITS
from fedunlearn.errors import Refused
from fedunlearn.settings.data import FLOWER_DATASETS, Data
from fedunlearn.standalone.columns import from_arrow
from fedunlearn.standalone.table import Contents, Table


def read_digits() -> Contents:
    """Read the file that `sklearn.datasets.load_digits` does. Importing that would add a second to each command."""
    file = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    rows = np.loadtxt(str(file), np.int64, delimiter=",")
    images = (rows[:, :-1].reshape(-1, 1, 8, 8) / 16).astype(np.float32)
    return Contents(Table.of("digits", images, rows[:, -1].copy()))


def read_flower_dataset(name: str, data: Data) -> Contents:
    """Read `flwr:NAME` or `flwr:NAME:SUBSET` whole. It is split as a file is, so rows keep their numbers.

    It is fetched by the library that Flower Datasets wraps, as Flower Datasets reports each use to Flower.
    """
    try:
        import datasets
    except ImportError:
        raise Refused(f'"{name}" needs the datasets extra: `pip install ".[datasets]"` in a clone.') from None
    dataset, _, subset = name.removeprefix(FLOWER_DATASETS).partition(":")
    counting, datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS, False
    try:
        splits = datasets.load_dataset(dataset, subset or None)
    except Exception as error:  # the hub, its client and the data set's own layout each fail in their own way
        raise Refused(f'cannot load the data set "{dataset}": {error}') from error
    finally:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = counting
    if "train" not in splits:
        raise Refused(f'the data set "{dataset}" has no split called "train", only {listing(list(splits))}.')
    test = next((splits[split] for split in TEST_SPLITS if split in splits), None)
    rows = from_arrow(name, splits["train"].with_format("arrow")[:], data)
    return Contents(rows, None if test is None else from_arrow(f"{name} (test)", test.with_format("arrow")[:], data))
