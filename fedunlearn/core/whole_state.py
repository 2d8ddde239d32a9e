"""A wrapped app's arrays as a `TrainState`, with nothing lost.

The flat float32 vector is what a method computes with. An array that it cannot hold exactly, such as one in float64 or
with infinities, or one that the layout lacks, is kept whole beside it.
"""

import json
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fedunlearn.core import state_dicts
from fedunlearn.core.layout import Layout, TensorSpec
from fedunlearn.core.tensors import finite, from_bytes
from fedunlearn.core.trajectory import TrainState

NAMES, WHOLE = "names", "whole."


def layout_of(tensors: Mapping[str, Tensor]) -> Layout:
    """Lay arrays out. With no model to look at, statistics are known by PyTorch's names, and by being integers."""
    weights, statistics = list[TensorSpec](), list[TensorSpec]()
    for name, tensor in tensors.items():
        spec = TensorSpec(names=[name], shape=tensor.shape, dtype=str(tensor.dtype).removeprefix("torch."))
        moves = tensor.is_floating_point() and not name.endswith(("running_mean", "running_var"))
        if tensor.numel():
            (weights if moves else statistics).append(spec)
    return Layout(weights=weights, statistics=statistics, frozen_sha256=state_dicts.sha256({}))


def span_of(name: str, tensor: Tensor, layout: Layout) -> slice | None:
    """Find where an array lies in the flat vector, if the layout has one of its name and shape."""
    spec = layout.by_name.get(name)
    return layout.spans[spec] if spec and spec.shape == tensor.shape else None


def pack(tensors: Mapping[str, Tensor], layout: Layout) -> TrainState:
    flat, kept = torch.zeros(layout.size), {NAMES: from_bytes(json.dumps(list(tensors)).encode())}
    for name, tensor in tensors.items():
        span, plain = span_of(name, tensor, layout), tensor.dtype == torch.float32 and finite(tensor)
        if span:
            flat[span] = (tensor if plain else _in_float32(tensor)).reshape(-1)
        if not (span and plain):
            kept[WHOLE + name] = tensor
    return TrainState(flat, kept)


def unpack(state: TrainState, layout: Layout, order: Sequence[str] = ()) -> dict[str, Tensor]:
    """Give the arrays in their own order and types, moved as the flat vector has been since they were packed.

    A state that was never packed has only the layout's arrays, which are given in `order` if there is one.
    """
    if NAMES not in state.optimizer:
        tensors = state_dicts.from_vector(state.weights, layout)
        return {name: tensors[name] for name in order or tensors}
    tensors = {}
    for name in json.loads(state.optimizer[NAMES].numpy().tobytes()):
        if (whole := state.optimizer.get(WHOLE + name)) is None:
            whole = state.weights[layout.spans[spec := layout.by_name[name]]].view(spec.shape)
        elif whole.is_floating_point() and (span := span_of(name, whole, layout)):
            whole = whole + (state.weights[span].view(whole.shape) - _in_float32(whole)).to(whole.dtype)
        tensors[name] = whole
    return tensors


def _in_float32(tensor: Tensor) -> Tensor:
    """Round to float32. An infinity, such as a mask's, counts as 0."""
    return tensor.float().nan_to_num(torch.nan, 0, 0)
