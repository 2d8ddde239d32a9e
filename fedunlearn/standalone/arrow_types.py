"""Arrow's column types as the three things that a model can take: numbers, text, or whole rows."""

import contextlib
import io
import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from . import images, numbers
from .errors import Refused
from .table import ImageFiles, Inputs

BYTES = (pa.binary(), pa.large_binary())


def readable(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert the types that Arrow computes little with: UUIDs to text, and other extensions to what they store."""
    if column.type == pa.uuid():
        return pa.chunked_array([[str(v) if isinstance(v, uuid.UUID) else v for v in column.to_pylist()]], pa.string())
    if isinstance(column.type, pa.BaseExtensionType) and not pa.types.is_nested(column.type.storage_type):
        return column.cast(column.type.storage_type)
    if isinstance(column.type, pa.BaseExtensionType):
        return pa.chunked_array([chunk.storage for chunk in column.chunks], column.type.storage_type)
    return column.cast(pa.float32()) if pa.types.is_float16(column.type) else column


def is_nested(kind: pa.DataType) -> bool:
    """Say whether a type's values are lists, structures or bytes."""
    return bool(pa.types.is_nested(kind) or kind in BYTES)


def is_image_struct(kind: pa.DataType) -> bool:
    """Say whether a type is the one in which Hugging Face stores images."""
    return bool(pa.types.is_struct(kind) and {"bytes", "path"} & set(kind.names))


def holds_rows(column: pa.ChunkedArray, or_file_names: bool) -> bool:
    """Say whether a column holds lists or images. Other bytes, such as hashes, are a kind of text."""
    if column.type in BYTES:
        return any(map(_is_image, column.drop_null()[:5].to_pylist()))
    names = column[: numbers.FIRST_CELLS].to_pylist() if or_file_names and not is_nested(column.type) else []
    files = bool(names) and all(isinstance(name, str) and name.lower().endswith(images.SUFFIXES) for name in names)
    return files or is_nested(column.type)


def flat(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert a column to float64 or to text."""
    kind = column.type
    if pa.types.is_date(kind) or pa.types.is_timestamp(kind):
        return numbers.days(column)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return column.cast(pa.float64(), safe=False)
    return as_text(column)


def as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert a column to text. Bytes that are not UTF-8 are written in hexadecimal."""
    if column.type not in BYTES and not pa.types.is_fixed_size_binary(column.type):
        return column.cast(pa.large_string())
    with contextlib.suppress(pa.ArrowInvalid):
        return column.cast(pa.large_string())
    return pa.chunked_array([[value and value.hex() for value in column.to_pylist()]], pa.large_string())


def whole_rows(origin: str, name: str, column: pa.ChunkedArray) -> Inputs:
    """Read a column that is the whole input: images, their file names, or lists of numbers."""
    folder = Path(origin).parent
    if is_image_struct(column.type):
        files = [image and (image.get("bytes") or folder / (image.get("path") or "")) for image in column.to_pylist()]
        return ImageFiles(np.array(files, object))
    if not pa.types.is_nested(column.type):
        values = column.to_pylist()
        return ImageFiles(np.array(values if column.type in BYTES else [folder / (v or "") for v in values], object))
    values, shape = column.combine_chunks(), [len(column)]
    while hasattr(values.type, "value_type") and len(lengths := pc.list_value_length(values).unique()) == 1:
        values, shape = values.flatten(), [*shape, lengths[0].as_py()]
    if pa.types.is_nested(values.type) or None in shape:
        raise Refused(f'{origin}: column "{name}" holds neither images nor lists of one length. Put it in data.ignore.')
    return np.asarray(values.to_numpy(zero_copy_only=False).reshape(shape))


def _is_image(contents: bytes) -> bool:
    try:
        Image.open(io.BytesIO(contents), formats=images.FORMATS).close()
    except Image.DecompressionBombError:
        return True
    except OSError, ValueError, SyntaxError:
        return False
    return True
