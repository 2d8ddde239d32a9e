"""How long users' files take to become rows: `python benchmarks/data_loading.py [--rows N] [FORM...]`.

Each figure is the CPU time to open a made-up source, agree its schema and load every client's rows once.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from PIL import Image

from fedunlearn.data.sources import open_source
from fedunlearn.settings.loading import parse

rng = np.random.default_rng(0)


def table(rows: int, numbers: int = 10) -> pa.Table:
    columns = {f"x{n}": rng.normal(100, 20, rows).round(2) for n in range(numbers)}
    wards, labels = rng.choice(["east", "west", "south"], rows), rng.choice(["ill", "well"], rows)
    return pa.table(columns | {"ward": wards, "label": labels})


def write(path: Path, cells: pa.Table, separator: str = ",") -> Path:
    pyarrow.csv.write_csv(cells, path, pyarrow.csv.WriteOptions(delimiter=separator, quoting_style="none"))
    return path


def csv(folder: Path, rows: int) -> Path:
    return write(folder / "a.csv", table(rows))


def decimal_commas(folder: Path, rows: int) -> Path:
    cells = table(rows)
    columns = [pc.replace_substring(column.cast(pa.string()), ".", ",") for column in cells.columns]
    return write(folder / "a.csv", pa.table(columns, cells.column_names), ";")


def parquet(folder: Path, rows: int) -> Path:
    pyarrow.parquet.write_table(table(rows), folder / "a.parquet")
    return folder / "a.parquet"


def thousand_files(folder: Path, rows: int) -> Path:
    for client in range(1000):
        write(folder / f"{client}.csv", table(rows // 1000))
    return folder


def wide(folder: Path, rows: int) -> Path:
    """1,000 columns, and a hundredth of the rows."""
    return write(folder / "a.csv", table(rows // 100, 1000))


def text(folder: Path, rows: int) -> Path:
    """40 words each, and a tenth of the rows."""
    words = np.array([f"word{n}" for n in range(30_000)], object)
    texts = [" ".join(row) for row in words[rng.integers(0, len(words), (rows // 10, 40))]]
    return write(folder / "a.csv", pa.table({"text": texts, "label": rng.integers(0, 4, len(texts))}))


def images(folder: Path, rows: int) -> Path:
    """32 × 32 PNG files, and a hundredth of the rows."""
    for number in range(rows // 100):
        (folder / str(number % 10)).mkdir(exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(folder / f"{number % 10}/{number}.png")
    return folder


FORMS = {form.__name__: form for form in (csv, decimal_commas, parquet, thousand_files, wide, text, images)}


def seconds_to_load(path: Path) -> float:
    started = time.process_time()
    open_source(parse({"data.source": str(path)})).survey()
    return time.process_time() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("forms", nargs="*", default=list(FORMS))
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    for name in options.forms:
        with tempfile.TemporaryDirectory() as scratch:
            print(f"{name:16}{seconds_to_load(FORMS[name](Path(scratch), options.rows)):6.1f} s", flush=True)
