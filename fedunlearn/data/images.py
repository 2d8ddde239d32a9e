"""Image files of any size and colour mode, brought to one shape."""

import io
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fedunlearn.core.schema import channels_first, channels_last
from fedunlearn.data.table import ImageFiles, Table
from fedunlearn.errors import Refused

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
"""Whatever a file is called, no other decoder sees it: some start outside programs."""
MAX_SIDE = 256
BUILT_IN_SIDE = 64
"""The built-in models gain little from more, and their weights are logged for each client in each round."""
SAMPLE = 500


def shape_for(table: Table, x: ImageFiles) -> tuple[int, ...]:
    """Choose the channels, height and width of one party's images."""
    shapes = []
    for row in range(0, len(x), -(-len(x) // SAMPLE)):
        with _opened(table, x, row) as image:
            upright = ImageOps.exif_transpose(image) if "exif" in image.info else image
            shapes.append((1 if Image.getmodebase(image.mode) == "L" else 3, upright.height, upright.width))
    return agree(shapes)


def agree(shapes: Sequence[tuple[int, ...]], largest: int = MAX_SIDE) -> tuple[int, ...]:
    """Choose the size that most have, or else a round size near the middle; in colour if any is.

    >>> agree([(1, 28, 28), (3, 28, 28), (1, 40, 30)]), agree([(3, 3000, 4000), (3, 600, 800), (3, 3024, 4032)])
    ((3, 28, 28), (3, 192, 256))
    """
    size, count = Counter(shape[1:] for shape in shapes).most_common(1)[0]
    if 2 * count <= len(shapes):
        size = tuple(max(8, 8 * round(statistics.median(shape[axis] for shape in shapes) / 8)) for axis in (1, 2))
    shrink = min(1, largest / max(size))
    return (max(shape[0] for shape in shapes), *(max(1, round(side * shrink)) for side in size))


def decode(table: Table, x: ImageFiles, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    if len(shape) not in (2, 3) or channels_first(shape)[0] not in (1, 3):
        raise Refused(f"{table.origin} holds images, but this run takes rows of shape {shape}.")
    channels, height, width = channels_first(shape)
    pixels = np.empty((len(x), height, width, channels), np.uint8)
    for row in range(len(x)):
        with _opened(table, x, row) as image:
            pixels[row] = _fitted(image, "L" if channels == 1 else "RGB", (width, height)).reshape(pixels.shape[1:])
    return pixels if channels_last(shape) else np.moveaxis(pixels, 3, 1).reshape(len(x), *shape)


def _fitted(image: Image.Image, mode: str, size: tuple[int, int]) -> NDArray[np.uint8]:
    if image.size != size:
        image.draft(None, (2 * max(size), 2 * max(size)))  # a large JPEG is decoded at a fraction of its size
    if "exif" in image.info:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # converting 16 bits would clip them
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image if image.mode == mode else image.convert(mode)
    return np.asarray(image if image.size == size else image.resize(size, Image.Resampling.BILINEAR))


@contextmanager
def _opened(table: Table, x: ImageFiles, row: int) -> Iterator[Image.Image]:
    file = x.files[row]
    try:
        with Image.open(file if isinstance(file, Path) else io.BytesIO(file or b""), formats=FORMATS) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        where = file if isinstance(file, Path) else table.place(row)
        raise Refused(f"{where} cannot be read as an image: {error}. Replace it or remove it.") from None
