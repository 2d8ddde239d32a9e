"""Files whose columns are typed: Parquet, with Hugging Face's image layout, and JSON Lines."""

from pathlib import Path

import pyarrow as pa

from . import resources
from .columns import from_arrow
from .errors import Refused
from .schema import Reading
from .table import Contents


def read_parquet(path: Path, data: Reading) -> Contents:
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            about = file.metadata  # a few bytes can stand for any number of equal rows
            resources.require_memory(about.num_rows * about.num_columns * 4, f"unpacking {path}", resources.SPLIT_IT)
            cells = file.read(use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise Refused(f"cannot read {path} as a Parquet file: {error}") from None
    return Contents(from_arrow(str(path), cells, data))


def read_json_lines(path: Path, data: Reading) -> Contents:
    from pyarrow.json import read_json

    try:
        cells = read_json(path)
    except (pa.ArrowException, OSError) as error:
        raise Refused(f"cannot read {path} as one JSON object a line: {error}") from None
    return Contents(from_arrow(str(path), cells, data))
