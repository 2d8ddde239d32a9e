"""The operations of ordinary layers, for tensors that have one more dimension in front, with a lane for each client.

No lane's result may depend on another lane's values, or on its own place.
"""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

VECTOR = 64
"""A multiple of the values that any processor works on at once. What is left over is rounded in another way."""
VECTOR_CHANNELS = 8 if torch.backends.cpu.get_cpu_capability() == "AVX2" else 16
"""The same, for kernels that go through each pixel's channels."""
FEW_CHANNELS = range(2, 4)
"""A CPU's kernel for colour images is twice as fast as its grouped one."""


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor among an operation's arguments."""

    index: int


@dataclass(frozen=True)
class Operation:
    """One call that a model's forward pass made, and the form of its first result."""

    rule: Rule
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    options: Mapping[str, Any]
    results: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Pass:
    """The state of one forward pass."""

    generators: Sequence[torch.Generator]
    """For each lane's dropout."""
    matrices: Set[Tensor]
    """Weights that only linear layers use. Autograd does not follow them, as their step is part of a product."""
    products: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)
    """Each use of such a weight, with its inputs and its outputs."""


type Rule = Callable[..., Any]
"""It takes the `Pass`, the `Operation`, and the operation's own arguments."""


def mapped(arguments: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """Apply a function to everything of one kind in nested arguments."""
    if isinstance(arguments, kind):
        return function(arguments)
    if isinstance(arguments, dict):
        return {name: mapped(value, kind, function) for name, value in arguments.items()}
    if type(arguments) in (list, tuple):
        return type(arguments)([mapped(value, kind, function) for value in arguments])
    return arguments


def reshape(_: Pass, op: Operation, x: Tensor, *ignored: Any, **also_ignored: Any) -> Tensor:
    return x.reshape(x.shape[0], *op.shape)


def convert(_: Pass, op: Operation, x: Tensor, *ignored: Any, **also_ignored: Any) -> Tensor:
    return x.to(op.dtype)


def relu(_: Pass, op: Operation, x: Tensor, inplace: bool = False) -> Tensor:
    return x.relu()


def arithmetic(_: Pass, op: Operation, *operands: Any, **options: Any) -> Any:
    """Apply an operation that broadcasts, and whose result IEEE 754 fixes."""

    def aligned(x: Tensor) -> Tensor:
        return x[(slice(None), *[None] * missing)] if (missing := len(op.shape) + 1 - x.ndim) else x

    return op.function(*mapped(operands, Tensor, aligned), **options)


def matmul(state: Pass, op: Operation, left: Tensor, right: Tensor) -> Any:
    return (arithmetic if min(left.ndim, right.ndim) > 2 else vmapped)(state, op, left, right)


def activation(_: Pass, op: Operation, x: Tensor, *arguments: Any, inplace: bool = False, **options: Any) -> Any:
    """Apply a function to each value. Lanes are padded, so that none has values left over after the last vector."""
    size = x[0].numel()
    if not size % VECTOR:
        return op.function(x, *arguments, **options)
    padded = F.pad(x.reshape(-1, size), (0, -size % VECTOR), value=1)
    return op.function(padded, *arguments, **options)[:, :size].reshape(x.shape)


def linear(state: Pass, op: Operation, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = x if x.ndim == 3 else x.reshape(x.shape[0], -1, x.shape[-1])
    y = torch.bmm(rows, weight.mT) if bias is None else torch.baddbmm(bias.unsqueeze(1), rows, weight.mT)
    if weight in state.matrices:
        state.products.append((weight, rows.detach(), y if y.requires_grad else y.requires_grad_()))
    return y if x.ndim == 3 else y.view(x.shape[0], *op.shape)


def convolution(state: Pass, op: Operation, x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Any:
    """Make the lanes the groups of one convolution."""
    stride, padding, dilation, groups = geometry
    if x.is_cpu and weight.shape[2] in FEW_CHANNELS:
        lanes = each_lane(state, op, x, weight, bias, *geometry)
        return _from_channels(_as_channels(lanes), len(x))
    weight = weight.flatten(0, 1).to(memory_format=torch.channels_last)
    bias = None if bias is None else bias.flatten()
    return _from_channels(F.conv2d(_as_channels(x), weight, bias, stride, padding, dilation, len(x) * groups), len(x))


def pooling(_: Pass, op: Operation, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    return _from_channels(op.function(_as_channels(x), *arguments, **options), len(x))


def batch_norm(
    _: Pass, op: Operation, x: Tensor, mean: Tensor | None, variance: Tensor | None, **options: Any
) -> Tensor:
    channels, statistics = len(x) * x.shape[2], (mean, variance)
    spare = -channels % VECTOR_CHANNELS if x.is_cpu else 0

    def joined(own: Tensor) -> Tensor:
        return F.pad(own.flatten(), (0, spare), value=1)

    wide, moved = _as_channels(x), mapped(statistics, Tensor, joined)
    wide = F.pad(wide.movedim(1, -1), (0, spare)).movedim(-1, 1) if spare else wide
    y = F.batch_norm(wide, *moved, **mapped(options, Tensor, joined))
    for own, new in zip(statistics, moved, strict=True):
        if own is not None and options["training"]:
            own.copy_(new[:channels].view_as(own))
    return _from_channels(y.movedim(1, -1)[..., :channels].contiguous().movedim(-1, 1) if spare else y, len(x))


def count(_: Pass, op: Operation, counter: Tensor, step: int) -> Tensor:
    """Add to a statistic in place, as BatchNorm counts its batches."""
    return counter.add_(step)


def dropout(
    state: Pass, op: Operation, x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    if not training or not p:
        return x
    shape = (*x.shape[1:3], 1, 1) if op.function is F.dropout2d else x.shape[1:]
    kept = [torch.empty(shape).bernoulli_(1 - p, generator=generator) for generator in state.generators]
    return x * torch.stack(kept).div_(1 - p).to(x.device)


def each_lane(_: Pass, op: Operation, *arguments: Any, **options: Any) -> Tensor:
    """Do the lanes in turn. An index out of one lane's range must not reach into the next."""
    lanes = mapped((arguments, options), Tensor, lambda x: iter(x.unbind()))
    calls = (mapped(lanes, type(iter(())), next) for _ in range(len(arguments[0])))
    return torch.stack([op.function(*own, **named) for own, named in calls])


def vmapped(_: Pass, op: Operation, *arguments: Any, **options: Any) -> Any:
    tensors: list[Tensor] = []
    mapped((arguments, options), Tensor, tensors.append)

    def one(*lane: Tensor) -> Any:
        rest = iter(lane)
        own, named = mapped((arguments, options), Tensor, lambda _: next(rest))
        return op.function(*own, **named)

    return torch.vmap(one)(*tensors)


def _as_channels(x: Tensor) -> Tensor:
    """Lay lanes side by side as channels. With each pixel's together, even a few fill a processor's vectors."""
    joined = x.transpose(0, 1).flatten(1, 2)
    return joined.to(memory_format=torch.channels_last) if joined.ndim == 4 else joined


def _from_channels(x: Tensor, lanes: int) -> Tensor:
    return x.view(x.shape[0], lanes, -1, *x.shape[2:]).transpose(0, 1)


_NAMES: dict[Rule, str] = {
    reshape: "view view_as reshape reshape_as flatten unflatten squeeze unsqueeze contiguous clone",
    convert: "float long to",
    relu: "relu",
    arithmetic: "add sub mul div neg abs remainder clamp eq ne lt le gt ge __rsub__ __rdiv__ __eq__ where masked_fill",
    matmul: "matmul bmm",
    activation: "gelu tanh sigmoid silu elu leaky_relu relu6 hardtanh softplus exp sqrt pow",
    linear: "linear",
    convolution: "conv2d",
    pooling: "max_pool2d avg_pool2d adaptive_avg_pool2d",
    batch_norm: "batch_norm",
    dropout: "dropout dropout2d",
    each_lane: "embedding conv1d group_norm",
    vmapped: "permute transpose movedim mT __getitem__ unbind chunk split cat stack sum mean amax softmax log_softmax "
    "layer_norm max_pool1d pad",
}
RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
"""By the name of torch's function or method."""
