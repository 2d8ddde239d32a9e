"""Image files of any size and colour mode, brought to one shape."""

import io
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from .errors import Refused
from .schema import VERSION, Encoding, Reading, channels_first, channels_last
from .table import ImageFiles, Table

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
"""Whatever a file is called, no other decoder sees it: some start outside programs."""
MAX_SIDE = 256
BUILT_IN_SIDE = 64
"""The built-in models gain little from more, and their weights are logged for each client in each round."""
SAMPLE = 500
SET_RANGE = 'Give the values of black and white in data.pixel-range, such as "0,4095"'


class Unreadable(Exception):
    """An image's values cannot be used. Whoever opened it says which image it is."""


def shape_for(table: Table, x: ImageFiles) -> tuple[int, ...]:
    """Choose the channels, height and width of one party's images."""
    shapes = []
    for row in _sampled(x):
        with opened(table, x, row) as image:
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


def refuse_dim(table: Table, data: Reading) -> None:
    """Refuse 16-bit images that use 12 bits or fewer, unless their range is stated. They would be nearly black."""
    x, brightest = table.x, 0
    if not isinstance(x, ImageFiles):
        return
    for row in _sampled(x):
        with opened(table, x, row) as image:
            cut = _is_cut_to_8_bits(image)
            if cut or (_white(image) == 65535 and not data.pixel_range):
                brightest = max(brightest, int(np.asarray(image.convert("RGB") if cut else image).max()) << 8 * cut)
                cure = "Save them with 8 bits, as Pillow reads no more of a colour image" if cut else SET_RANGE
        if brightest > 4095:
            return
    if brightest:
        raise Refused(f"{table.origin} holds 16-bit images with no value above 4095, of 65535. {cure}.")


def decode(table: Table, x: ImageFiles, schema: Encoding) -> NDArray[Any]:
    """Decode images to the run's shape: as bytes, or as floats from 0 to 1 where any has more than 8 bits."""
    channels, height, width = _sides(table.origin, schema.shape)
    pixels: NDArray[Any] = np.empty((len(x), height, width, channels), np.uint8)
    for row in range(len(x)):
        with opened(table, x, row) as image:
            if image.size != (width, height):  # a large JPEG is decoded at a fraction of its size
                image.draft(None, (2 * max(width, height),) * 2)
            fitted = _fitted(plain(image, schema.pixel_range, schema.encoder_version), channels, height, width)
        if fitted.dtype != np.uint8 and pixels.dtype == np.uint8:
            pixels = pixels.astype(np.float32)
        pixels[row] = fitted
    return _laid_out(pixels if pixels.dtype == np.uint8 else pixels / 255, schema.shape)


def each(table: Table, x: ImageFiles, schema: Encoding) -> Iterator[Image.Image]:
    """Decode images at their own sizes."""
    for row in range(len(x)):
        with opened(table, x, row) as image:
            upright = plain(image, schema.pixel_range).copy()
        yield upright


def as_array(origin: str, image: Image.Image, data: Reading, processed: bool) -> NDArray[Any]:
    """Turn a Dataset's PIL image into pixels: of `data.shape`, or else at its own size with its channels last.

    One that is to be `processed` keeps its size, and has its channels first, which no size can make ambiguous.
    """
    if not processed and not data.shape and image.mode in ("L", "RGB", "RGBA"):
        return np.asarray(image)
    grey, image = Image.getmodebase(image.mode) == "L", plain(image, data.pixel_range)
    own = (image.height, image.width)
    shape = (3, *own) if processed else data.shape or (own if grey else (*own, 3))
    pixels = _laid_out(_fitted(image, *_sides(origin, shape))[None], shape)[0]
    return np.asarray(pixels if pixels.dtype == np.uint8 else pixels / 255)


def plain(image: Image.Image, ends: tuple[float, ...], version: int = VERSION) -> Image.Image:
    """Turn an image upright and opaque, with values from 0 to 255. Those of a deeper image become fractions."""
    white = _white(image)
    if "exif" in image.info:
        image = ImageOps.exif_transpose(image)
    if version < 3 and image.mode.startswith("I"):
        return Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if version < 3 and image.mode == "F":
        return image.convert("L")
    if white != 255:
        values = np.asarray(image, np.float64)
        if not np.isfinite(values).all():
            raise Unreadable("is an image with a pixel that is not a finite number. Replace it or remove it")
        if not ends and not (white and values.min() >= 0 and values.max() <= white):
            raise Unreadable(
                f"is an image with values from {values.min():g} to {values.max():g}, in no fixed range. {SET_RANGE}"
            )
        return Image.fromarray(np.interp(values, ends or (0, white), (0, 255)).astype(np.float32))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _white(image: Image.Image) -> int:
    """Give the value that an image's format has for white, or 0 where it has none."""
    if image.mode.startswith("I"):
        return 65535 if image.mode != "I" or image.format in ("PPM", "PNG") else 0
    return 1 if image.mode == "F" else 255


def _is_cut_to_8_bits(image: Image.Image) -> bool:
    return image.mode in ("RGB", "RGBA") and ";16" in str(getattr(image, "tile", "")) and image.format != "BMP"


def _sampled(x: ImageFiles) -> range:
    return range(0, len(x), max(1, -(-len(x) // SAMPLE)))


def _sides(origin: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) not in (2, 3) or channels_first(shape)[0] not in (1, 3):
        raise Refused(f"{origin} holds images, but this run takes rows of shape {shape}.")
    return channels_first(shape)


def _fitted(image: Image.Image, channels: int, height: int, width: int) -> NDArray[Any]:
    mode = "F" if image.mode == "F" else "L" if channels == 1 else "RGB"
    image = image if image.mode == mode else image.convert(mode)
    image = image if image.size == (width, height) else image.resize((width, height), Image.Resampling.BILINEAR)
    pixels = np.asarray(image).reshape(height, width, -1)
    return pixels.clip(0, 255).repeat(channels, 2) if mode == "F" else pixels


def _laid_out(pixels: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    return pixels if channels_last(shape) else np.moveaxis(pixels, 3, 1).reshape(len(pixels), *shape)


@contextmanager
def opened(table: Table, x: ImageFiles, row: int) -> Iterator[Image.Image]:
    file = x.files[row]
    try:
        # Given a path, Pillow maps a plain grey TIFF into memory, and scrambles one that is to be turned.
        stream = file.open("rb") if isinstance(file, Path) else io.BytesIO(file or b"")
        with stream, Image.open(stream, formats=FORMATS) as image:
            yield image
    except (Unreadable, OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        where = file if isinstance(file, Path) else table.place(row)
        if isinstance(error, Unreadable):
            raise Refused(f"{where} {error}.") from None
        raise Refused(f"{where} cannot be read as an image: {error}. Replace it or remove it.") from None
