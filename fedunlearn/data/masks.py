"""Reading masks, which give each pixel's class as a whole number: from arrays, or from image files."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fedunlearn.data import labels
from fedunlearn.errors import Refused
from fedunlearn.standalone import images
from fedunlearn.standalone.table import ImageFiles, Table


def each(table: Table, sides: tuple[int, ...] = ()) -> Iterator[NDArray[np.int64]]:
    """Yield each row's mask. Given `sides`, one whose image is resized is resized too, and any other must have them."""
    y = labels.required(table)
    if y.ndim < 3 and y.dtype.kind != "O":
        raise Refused(f'{table.origin} has no masks: task = "segmentation" needs a class for each pixel of each row.')
    for row in range(len(table)):
        mask = _read(table, ImageFiles(y), row) if y.dtype.kind == "O" else y[row]
        if mask.dtype.kind not in "biu" and not (mask.dtype.kind == "f" and (mask % 1 == 0).all()):
            raise Refused(f"{table.place(row)} has a mask that is not all whole numbers. Give each pixel its class.")
        if sides and isinstance(table.x, ImageFiles) and mask.squeeze().ndim == len(sides):
            mask = resized(mask.squeeze(), sides)
        if sides and mask.shape not in (sides, (1, *sides), (*sides, 1)):
            raise Refused(f"{table.place(row)} has a mask of shape {mask.shape}, but its image needs {sides}.")
        yield mask.reshape(sides or mask.shape).astype(np.int64)


def resized(mask: NDArray[Any], sides: tuple[int, ...]) -> NDArray[Any]:
    """Give each pixel the class of the nearest. Blending would make up classes.

    >>> resized(np.array([[0, 7]]), (1, 4)).tolist()
    [[0, 0, 7, 7]]
    """
    nearest = [(2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(mask.shape, sides, strict=True)]
    return np.asarray(mask[np.ix_(*nearest)])


def of_image(image: Image.Image) -> NDArray[Any]:
    """Read an image's own values, or its palette's numbers. A colour is the number 0x1RRGGBB, and a grey its level."""
    image = ImageOps.exif_transpose(image)
    if len(image.getbands()) == 1:
        return np.asarray(image)
    red, green, blue = np.asarray(image.convert("RGB"), np.int32).transpose(2, 0, 1)
    return np.asarray(np.where((red == green) & (green == blue), red, 1 << 24 | red << 16 | green << 8 | blue))


def _read(table: Table, files: ImageFiles, row: int) -> NDArray[Any]:
    with images.opened(table, files, row) as image:
        if image.format == "JPEG":
            raise images.Unreadable("is a mask saved as JPEG, which blurs classes into others. Save masks as PNG")
        return of_image(image)
