"""Images for a Hugging Face model, which its own processor resizes, crops and normalises."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from . import hub, images
from .errors import Refused
from .schema import Encoding, channels_first, channels_last
from .table import Columns, ImageFiles, Table


@cache
def shape_for(name: str) -> tuple[int, ...]:
    """Find the shape that a model's processor gives every image."""
    wide, tall = (_processed(name, Image.new("RGB", size)).shape for size in ((96, 64), (64, 96)))
    if wide != tall:
        raise Refused(
            f'the image processor of "{name}" gives images of different sizes, which cannot share a batch. '
            "Save a copy of the model whose processor has a fixed size or a crop, and name that folder."
        )
    return tuple(wide)


def encode(table: Table, x: ImageFiles | Iterable[NDArray[Any]] | Columns, schema: Encoding) -> NDArray[np.float32]:
    if isinstance(x, Columns):
        raise Refused(f"{table.origin} is a table, but this run takes images.")
    found = images.each(table, x, schema) if isinstance(x, ImageFiles) else (_image(table, row) for row in x)
    values = np.empty((len(table), *schema.shape), np.float32)
    for row, image in enumerate(found):
        values[row] = _processed(schema.processor, image)
    return values


def _processed(name: str, image: Image.Image) -> NDArray[np.float32]:
    processor = hub.image_processor(name)
    means: Any = getattr(processor, "image_mean", None)
    image = image.convert("L" if np.shape(means) == (1,) else "RGB")  # most processors take the mode as it comes
    try:
        return np.asarray(processor(image, return_tensors="np")["pixel_values"][0], np.float32)
    except (ValueError, TypeError, KeyError) as error:
        raise Refused(f'the image processor of "{name}" fails on an image of size {image.size}: {error}') from error


def _image(table: Table, row: NDArray[Any]) -> Image.Image:
    if row.ndim not in (2, 3) or channels_first(row.shape)[0] not in (1, 3, 4) or row.dtype.kind not in "fiub":
        raise Refused(f"{table.origin} has {row.dtype} rows of shape {row.shape}, but this run takes images.")
    white = 255 if row.dtype.kind in "iu" else 1
    if not 0 <= row.min() <= row.max() <= white:
        raise Refused(
            f"{table.origin} holds {row.dtype} from {row.min():g} to {row.max():g}, but the model's image processor "
            "takes integers from 0 to 255, or floats from 0 to 1. Give it the images as they are; or, if they have "
            'been through it already, train with data.kind = "float".'
        )
    pixels = row if channels_last(row.shape) else np.moveaxis(row.reshape(channels_first(row.shape)), 0, 2)
    pixels = np.rint(pixels * (255 / white)).astype(np.uint8)
    return images.plain(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), ())
