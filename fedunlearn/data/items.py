"""Telling the input, the label and the record id apart in an item of a user's Dataset."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from fedunlearn.core.schema import channels_first
from fedunlearn.data import masks
from fedunlearn.errors import Refused
from fedunlearn.settings.data import Data
from fedunlearn.settings.definition import Settings
from fedunlearn.standalone import images
from fedunlearn.standalone.columns import of_texts
from fedunlearn.standalone.roles import LABELS
from fedunlearn.standalone.table import Inputs

ONE_INPUT = "a model takes one input. Join them into one tensor, and take it apart in the model's `forward`"
SECOND = f"It cannot be a second input, as {ONE_INPUT}."
ONE_SHAPE = "Give them one shape, or set data.shape: shorter sequences are padded with zeros, and PIL images resized."
SETTLE = 'Name the members in data.label, data.features and data.id-column; a tuple\'s are "1", "2", and so on.'


def subject_member(item: Any, data: Data) -> Any:
    """Find the key or position of the member that says who an item is about, or give None."""
    keys = item if isinstance(item, Mapping) else range(len(item))
    return next((k for k in keys if str(k if isinstance(item, Mapping) else k + 1) == data.subject_column), None)


def members(origin: str, item: Any, data: Data) -> list[Any]:
    """Find the keys or positions of an item's input, its label and any record id. Settings come before defaults."""
    if isinstance(item, Mapping):
        keys, label, record = {str(key): key for key in item}, [str(key) for key in item if key in LABELS], "id"
        label = label or ["mask"] * ("image" in keys)
    elif isinstance(item, tuple | list):
        keys = {str(position + 1): position for position in range(len(item))}
        label, record = ["2"], "" if data.label in keys or keys.keys() & {*data.features, *data.ignore} else "3"
        if len(keys.keys() - {data.subject_column}) > 3 and data.label not in keys:
            raise Refused(f"{origin} gives items of {len(item)} members, and any could be the label. {SETTLE}")
    else:
        raise Refused(
            f'{origin} gives a {type(item).__name__} as an item, not (input, label) or a dict of an input and "label".'
        )
    if data.subject_column != data.id_column:
        keys = {name: key for name, key in keys.items() if name != data.subject_column}
    label = [data.label] if data.label in keys else [name for name in label if name in keys]
    if len(label) != 1:
        raise Refused(f"{origin} gives items of the members {', '.join(keys)}, with no one label. {SETTLE}")
    named = [*label, *(name for name in [data.id_column if data.id_column in keys else record] if name in keys)]
    inputs = [name for name in keys if name not in (*named, *data.ignore)]
    inputs = [name for name in inputs if name in data.features] or inputs
    if len(inputs) != 1 or len(set(named)) < len(named):
        several = f"{ONE_INPUT}, or name the one to use in data.features"
        raise Refused(
            f"{origin} gives {len(inputs)} inputs in an item ({', '.join(inputs) or 'none is left'}), but {several}."
        )
    return [keys[name] for name in (*inputs, *named)]


def as_array(origin: str, value: Any) -> NDArray[Any]:
    if isinstance(value, (int, np.ndarray, np.generic, str)):
        return np.asarray(value)
    if isinstance(value, torch.Tensor):
        try:
            return value.numpy()
        except TypeError, RuntimeError:  # NumPy has no bfloat16, no sparse arrays, no gradients and no GPU
            return (value.float() if value.dtype == torch.bfloat16 else value).to_dense().numpy(force=True)
    if isinstance(value, Mapping) or (isinstance(value, tuple) and any(map(np.ndim, value))):
        raise Refused(f"{origin} gives a {type(value).__name__} of {len(value)} as one member, but {ONE_INPUT}.")
    try:
        return np.asarray(value)
    except ValueError:
        raise Refused(f"{origin} gives a list of parts that differ in shape, but {ONE_INPUT}.") from None


def as_input(origin: str, value: Any, data: Data, processed: bool) -> NDArray[Any]:
    """Turn an input into an array. With `data.shape`, a PIL image is resized and a short sequence padded with zeros."""
    if isinstance(value, str):
        return np.array(value, object)
    if isinstance(value, Image.Image):
        return images.as_array(origin, value, data, processed)
    array, shape = as_array(origin, value), data.shape
    if array.ndim == len(shape) in (1, 2) and array.shape[1:] == shape[1:] and len(array) < shape[0]:
        return np.concatenate([array, np.zeros((shape[0] - len(array), *shape[1:]), array.dtype)])
    return array


def as_target(origin: str, value: Any, data: Data) -> NDArray[Any]:
    """Turn a label into an array. A PIL image is a mask, which `data.shape` resizes as it does the input."""
    if not isinstance(value, Image.Image):
        return as_array(origin, value)
    mask = masks.of_image(value)
    return masks.resized(mask, channels_first(data.shape)[1:]) if len(data.shape) in (2, 3) else mask


def stacked(origin: str, inputs: list[NDArray[Any]], like: Inputs) -> Inputs:
    """Stack inputs that were read again, as the type that they first had."""
    if not isinstance(like, np.ndarray):
        return of_texts(np.stack(inputs))
    if other := {x.shape for x in inputs} - {like.shape[1:]}:
        raise Refused(f"{origin} now gives an item of shape {min(other)}, where it gave {like.shape[1:]}.")
    return np.stack(inputs).astype(like.dtype, copy=False)


def refuse_doubtful(origin: str, y: NDArray[Any], ids: NDArray[Any] | None, settings: Settings) -> None:
    """Refuse members that do not hold what their places say, as the label may then be another of them."""
    if ids is not None and ((ids.dtype.kind == "f" and (ids % 1).any()) or len(set(ids.tolist())) < len(ids)):
        raise Refused(
            f"{origin}: the member that is taken for a record id repeats or is a fraction, so "
            f"it may be the label, a weight or a second input. {SETTLE}"
        )
    stated = settings.task or settings.data.classes or settings.data.label
    if not stated and len(set(y.tolist())) > max(20, 0.9 * len(y)):
        raise Refused(
            f"{origin}: the member that is taken for the label differs in nearly every item. {SETTLE} "
            'For quantities, set task = "regression".'
        )
