import csv
import io

import numpy as np
import pytest

from fedunlearn.data.sources import open_source
from fedunlearn.settings.loading import parse


@pytest.fixture
def load(tmp_path):
    """A source's schema and each client's training rows. Keywords are `data.` settings, and `model`."""

    def load(source, model="mlp", **data):
        data = {"test-share": 0, "clients": 1} | {key.replace("_", "-"): value for key, value in data.items()}
        values = {f"data.{key}": value for key, value in data.items()}
        opened = open_source(parse(values | {"data.source": str(source), "model.name": model}), tmp_path)
        survey = opened.survey()
        return survey.schema, {client: opened.client_data(client, survey.schema).train for client in survey.clients}

    return load


@pytest.fixture
def patients():
    """A header and rows of text cells, in which the label follows from the other columns."""

    def patients(count=40, seed=0):
        rng, rows = np.random.default_rng(seed), [["age", "dose", "ward", "label"]]
        for _ in range(count):
            age, dose, ward = rng.integers(20, 90), rng.uniform(0, 3000), rng.choice(["east", "west", "Süd"])
            rows.append([str(age), f"{dose:.2f}", str(ward), "ill" if age + 40 * (ward == "east") > 65 else "well"])
        return rows

    return patients


@pytest.fixture
def write(tmp_path):
    """Writes text, or rows as CSV, under the test's folder."""

    def write(name, contents, separator=","):
        if not isinstance(contents, str):
            text = io.StringIO()
            csv.writer(text, delimiter=separator, lineterminator="\n").writerows(contents)
            contents = text.getvalue()
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(contents, encoding="utf-8", newline="")
        return tmp_path / name

    return write
