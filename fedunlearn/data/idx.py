"""The IDX files in which MNIST and Fashion-MNIST are published, packed with gzip or not."""

import gzip
import re
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedunlearn.errors import Refused
from fedunlearn.settings.data import Data
from fedunlearn.standalone.table import Contents, Table

IMAGES = re.compile(r"(.+)[-_.]images[-_.]idx\d[-_.]ubyte(\.gz)?", re.IGNORECASE)
TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(path: Path, data: Data) -> Contents:
    """Read the images in `path`, with the labels in the file of the same name beside it."""
    stem = re.split("(?i)images(?=.idx)", path.name)[0]
    beside = [p for p in sorted(path.parent.iterdir()) if p.name.lower().startswith(f"{stem}labels".lower())]
    x, y = _array(path), _array(beside[0]) if beside else None
    if y is not None and y.shape != x.shape[:1]:
        raise Refused(f"{path} holds {len(x)} images, but {beside[0]} holds {y.size} labels.")
    lacks = "" if beside else f"{path} has no file {stem}labels-idx1-ubyte beside it."
    return Contents(replace(Table.of(str(path), x, y), lacks=lacks))


def _array(path: Path) -> NDArray[Any]:
    try:
        raw = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
        if raw[:2] != b"\0\0" or raw[2] not in TYPES or not raw[3]:
            raise ValueError("it does not start as one does")
        shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
        return np.frombuffer(raw, TYPES[raw[2]], offset=4 + shape.nbytes).reshape(shape.tolist())
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise Refused(f"cannot read {path} as an IDX file: {error}. It may be cut short; fetch it again.") from None
