"""Moving between a module's named tensors and the flat vector of its layout."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fedunlearn.compute import seeded
from fedunlearn.errors import Refused
from fedunlearn.models.layout import Layout, Slot

State = Mapping[str, Tensor]


def sha256(state: State) -> str:
    """Covers names, types, shapes and values, and nothing else: equal models give equal hashes."""
    digest = hashlib.sha256()
    for name, tensor in sorted(state.items()):
        digest.update(f"{name}\0{tensor.dtype}\0{tuple(tensor.shape)}\0".encode())
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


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
        slot = Slot(names=group, shape=tensor.shape, dtype=str(tensor.dtype).removeprefix("torch."))
        if tensor.requires_grad and tensor.numel():
            weights.append(slot)
        elif not torch.equal(before[group[0]], after[group[0]]):
            statistics.append(slot)
        else:
            rest |= dict.fromkeys(group, before[group[0]])
    model.eval().load_state_dict(before)
    if not weights:
        raise Refused("the model has no parameter that trains.")
    return Layout(weights=weights, statistics=statistics, frozen_sha256=sha256(rest))


def frozen(state: State, layout: Layout) -> dict[str, Tensor]:
    moving = {name for slot in layout.spans for name in slot.names}
    return {name: tensor for name, tensor in state.items() if name not in moving}


def flatten(state: State, layout: Layout) -> Tensor:
    return torch.cat([state[slot.names[0]].detach().reshape(-1).float() for slot in layout.spans])


def unflatten(flat: Tensor, layout: Layout) -> dict[str, Tensor]:
    return {
        name: flat[span].reshape(slot.shape).to(getattr(torch, slot.dtype))
        for slot, span in layout.spans.items()
        for name in slot.names
    }


def load(model: nn.Module, flat: Tensor, layout: Layout) -> None:
    Loaded(model, layout).load(flat)


class Loaded:
    """A module that is filled and read again and again. Walking it each time would cost as much as a small step."""

    def __init__(self, model: nn.Module, layout: Layout) -> None:
        self.model, self._layout, state = model, layout, model.state_dict(keep_vars=True)
        self._weights = [state[slot.names[0]] for slot in layout.weights]
        self._sizes = [slot.size for slot in layout.spans]
        self.parameters: list[Tensor] = [p for p in model.parameters() if p.requires_grad]

    @torch.no_grad()
    def load(self, flat: Tensor) -> None:
        for tensor, values in zip(self._tensors(), flat.split(self._sizes), strict=True):
            tensor.copy_(values.view_as(tensor))

    @torch.no_grad()
    def flatten(self) -> Tensor:
        return torch.cat([tensor.reshape(-1).float() for tensor in self._tensors()])

    def _tensors(self) -> list[Tensor]:
        """A forward pass may put a new tensor in a statistic's place, so those are looked up."""
        state = self.model.state_dict(keep_vars=True) if self._layout.statistics else {}
        return self._weights + [state[slot.names[0]] for slot in self._layout.statistics]


def settle(flat: Tensor, layout: Layout) -> Tensor:
    """Make averaged or corrected statistics valid, in place: whole counters and positive variances."""
    for slot in layout.statistics:
        if not getattr(torch, slot.dtype).is_floating_point:
            flat[layout.spans[slot]].round_()
        elif slot.names[0].endswith("running_var"):
            flat[layout.spans[slot]].clamp_(min=1e-12)
    return flat
