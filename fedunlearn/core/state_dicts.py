"""Moving between a module's named tensors and the flat vector of its layout."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fedunlearn.core import model_hash
from fedunlearn.core.layout import Layout, TensorSpec
from fedunlearn.core.tensors import flatten, seeded
from fedunlearn.errors import Refused

StateDict = Mapping[str, Tensor]


def sha256(state: StateDict) -> str:
    return model_hash.sha256(
        (
            name,
            str(t.dtype).removeprefix("torch."),
            t.shape,
            t.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data,
        )
        for name, t in sorted(state.items())
    )


def find_layout(model: nn.Module, x: Tensor) -> Layout:
    """Sort a model's tensors into weights, statistics and frozen ones, by one forward pass in training mode."""
    live = model.state_dict(keep_vars=True)
    names: dict[int, list[str]] = {}
    for name, tensor in live.items():
        names.setdefault(id(tensor), []).append(name)
    before = {name: tensor.detach().clone() for name, tensor in live.items()}
    with seeded(0), torch.no_grad():
        model.train()(x)
    after = model.state_dict()
    weights, statistics = [], []
    rest: dict[str, Tensor] = {}
    for group in names.values():
        tensor = live[group[0]]
        spec = TensorSpec(names=group, shape=tensor.shape, dtype=str(tensor.dtype).removeprefix("torch."))
        if tensor.requires_grad and tensor.numel():
            weights.append(spec)
        elif not torch.equal(before[group[0]], after[group[0]]):
            statistics.append(spec)
        else:
            rest |= dict.fromkeys(group, before[group[0]])
    model.eval().load_state_dict(before)
    if not weights:
        raise Refused("the model has no parameter that trains.")
    return Layout(weights=weights, statistics=statistics, frozen_sha256=sha256(rest))


def frozen(state: StateDict, layout: Layout) -> dict[str, Tensor]:
    moving = {name for spec in layout.spans for name in spec.names}
    return {name: tensor for name, tensor in state.items() if name not in moving}


def to_vector(state: StateDict, layout: Layout) -> Tensor:
    return flatten(state[spec.names[0]].detach().float() for spec in layout.spans)


def from_vector(flat: Tensor, layout: Layout) -> dict[str, Tensor]:
    return {
        name: flat[span].reshape(spec.shape).to(getattr(torch, spec.dtype))
        for spec, span in layout.spans.items()
        for name in spec.names
    }


def load(model: nn.Module, flat: Tensor, layout: Layout) -> None:
    FlatModel(model, layout).load(flat)


class FlatModel:
    """A module that is filled and read again and again. Walking it each time would cost as much as a small step."""

    def __init__(self, model: nn.Module, layout: Layout) -> None:
        self.model, self._layout, state = model, layout, model.state_dict(keep_vars=True)
        self._weights = [state[spec.names[0]] for spec in layout.weights]
        self._sizes = [spec.size for spec in layout.spans]
        self.parameters: list[Tensor] = [p for p in model.parameters() if p.requires_grad]

    @torch.no_grad()
    def load(self, flat: Tensor) -> None:
        for tensor, values in zip(self._tensors(), flat.split(self._sizes), strict=True):
            tensor.copy_(values.view_as(tensor))

    @torch.no_grad()
    def vector(self) -> Tensor:
        return flatten(tensor.float() for tensor in self._tensors())

    def _tensors(self) -> list[Tensor]:
        """List the tensors in layout order. Statistics are looked up anew, as a forward pass may replace them."""
        state = self.model.state_dict(keep_vars=True) if self._layout.statistics else {}
        return self._weights + [state[spec.names[0]] for spec in self._layout.statistics]


def fix_statistics(flat: Tensor, layout: Layout) -> Tensor:
    """Make averaged or corrected statistics valid, in place: whole counters and positive variances."""
    for spec in layout.statistics:
        if not getattr(torch, spec.dtype).is_floating_point:
            flat[layout.spans[spec]].round_()
        elif spec.names[0].endswith("running_var"):
            flat[layout.spans[spec]].clamp_(min=1e-12)
    return flat
