"""Data sets that are named, not files: scikit-learn's digits, and any that Flower Datasets can fetch."""

import numpy as np

from fedunlearn.data.columns import from_arrow
from fedunlearn.data.folders import TEST_SPLITS
from fedunlearn.data.table import Contents, Table
from fedunlearn.errors import Refused
from fedunlearn.settings.data import FLOWER_DATASETS, Data


def read_digits() -> Contents:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    return Contents(Table.of("digits", images, digits.target))


def read_flower_dataset(name: str, data: Data) -> Contents:
    """Read `flwr:NAME` or `flwr:NAME:SUBSET` whole. It is split as a file is, so rows keep their numbers."""
    try:
        from flwr_datasets import FederatedDataset
    except ImportError:
        raise Refused(f'"{name}" needs the datasets extra: `pip install ".[datasets]"` in a clone.') from None
    dataset, _, subset = name.removeprefix(FLOWER_DATASETS).partition(":")
    splits = {}

    def keep(loaded: dict[str, object]) -> object:
        splits.update(loaded)  # the preprocessor is the one public place that is shown which splits there are
        return loaded

    try:
        federated = FederatedDataset(
            dataset=dataset, subset=subset or None, preprocessor=keep, partitioners={"train": 1}, shuffle=False
        )
        tests = (federated.load_split(split) for split in TEST_SPLITS if split in splits)
        train, test = federated.load_split("train"), next(tests, None)
    except Exception as error:  # the hub, its client and the data set's own layout each fail in their own way
        raise Refused(f'Flower Datasets cannot load "{dataset}": {error}') from error
    rows = from_arrow(name, train.with_format("arrow")[:], data)
    return Contents(rows, None if test is None else from_arrow(f"{name} (test)", test.with_format("arrow")[:], data))
