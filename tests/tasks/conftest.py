import csv

import numpy as np
import pytest


@pytest.fixture
def write(tmp_path):
    """Writes columns as a CSV file."""

    def write(name, separator=",", **columns):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=separator).writerows([columns, *zip(*columns.values(), strict=True)])
        return path

    return write


@pytest.fixture
def rng():
    return np.random.default_rng(0)
