"""The user's model and optimiser, read and written as flat vectors."""

import gc
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from fedunlearn.core.tensors import flatten, unflatten
from fedunlearn.core.trajectory import TrainState
from fedunlearn.errors import Refused
from fedunlearn.online.log import Snapshot
from fedunlearn.online.ranks import ranks_of

OPTIMIZERS = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW)


class Training:
    """Follows the parameters that the optimiser trains. Frozen ones are neither logged nor changed."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        if type(optimizer) not in OPTIMIZERS:
            raise Refused(
                f"LMCleaner cannot rerun the optimiser {type(optimizer).__name__}. Use torch.optim.SGD, Adam or AdamW."
            )
        self.optimizer, self.module = optimizer, _unwrap(model)
        listed = [p for group in optimizer.param_groups for p in group["params"]]
        trained = {p for p in listed if p.requires_grad}
        named = {name: p for name, p in self.module.named_parameters() if p in trained}
        if not trained or len(named) != len(trained):
            raise Refused(
                "The optimiser must train at least one parameter, and only this model's. Build it from "
                "`model.parameters()`, after any sharding."
            )
        kinds = {(p.dtype, p.device) for p in trained}
        if len(kinds) > 1 or not {dtype for dtype, _ in kinds} <= {torch.float32, torch.float64}:
            raise Refused(
                f"The trained parameters must be all float32 or all float64, on one device, not {kinds}. A "
                "correction is lost in 16-bit rounding: use `torch.autocast` inside the loss function."
            )
        self.names, self.parameters = list(named), list(named.values())
        self.device = self.parameters[0].device
        self.ranks = ranks_of(model, self.parameters)
        self.shapes = [self.ranks.local(p).shape for p in self.parameters]
        place = {p: i for i, p in enumerate(self.parameters)}
        self.groups = [[place[p] for p in group["params"] if p in place] for group in optimizer.param_groups]
        self._frozen = [p for p in listed if p not in trained]
        self._modules = list(self.module.modules())
        saved = self.module.state_dict(keep_vars=True)
        self.buffer_names = [name for name, _ in self.module.named_buffers() if name in saved]
        self._plateau = False

    def has_plateau_scheduler(self) -> bool:
        """Say whether a `ReduceLROnPlateau` has been seen. It leaves no mark on its optimiser, so it is looked for."""
        kinds = (ReduceLROnPlateau, *ReduceLROnPlateau.__subclasses__())
        self._plateau = self._plateau or any(
            type(item) in kinds and getattr(item, "optimizer", None) is self.optimizer
            for item in gc.get_referrers(*kinds)
        )
        return self._plateau

    def modes(self) -> tuple[bool, ...]:
        return tuple([module.training for module in self._modules])

    def random(self) -> tuple[Tensor, ...]:
        if self.device.type == "cpu":
            return (torch.get_rng_state(),)
        return torch.get_rng_state(), torch.get_device_module(self.device).get_rng_state(self.device)

    def set_random(self, states: tuple[Tensor, ...]) -> None:
        torch.set_rng_state(states[0].cpu())
        if self.device.type != "cpu" and states[1:]:
            torch.get_device_module(self.device).set_rng_state(states[1].cpu(), self.device)

    def settings(self) -> tuple[dict[str, Any], ...]:
        groups = self.optimizer.param_groups
        if len(groups) != len(self.groups) or any(p.grad is not None for p in self._frozen):
            raise Refused(
                "Parameters were added or unfrozen after the LMCleaner was made, so its log cannot follow "
                "them. Call `close()`, and make a new one."
            )
        # A scheduler changes a tensor learning rate in place.
        rates = [lr.clone() if isinstance(lr := group["lr"], Tensor) else lr for group in groups]
        return tuple([{**group, "params": None, "lr": lr} for group, lr in zip(groups, rates, strict=True)])

    def gradient(self) -> tuple[Tensor, tuple[int, ...]]:
        """Return the flat gradient, and the places of the parameters that have none."""
        pieces, unused = [], []
        for i, parameter in enumerate(self.parameters):
            if (grad := parameter.grad) is None:
                unused.append(i)
                grad = torch.zeros_like(parameter)
            pieces.append(self.ranks.local(grad))
        flat = flatten(pieces).detach()
        # `GradScaler` also leaves a fused optimiser to unscale the gradient.
        scale = getattr(self.optimizer, "grad_scale", None)
        return flat if scale is None else flat.div_(scale.to(flat)), tuple(unused)

    def has_gradient(self) -> bool:
        """Say whether there is a gradient. There is none after `zero_grad`, whether that sets to None or to zero."""
        return any(gradient.any() for gradient in self._gradients())

    def overflowed(self) -> bool:
        return not all(gradient.isfinite().all() for gradient in self._gradients())

    def is_idle_step(self) -> bool:
        """Say whether this `step()` will change nothing. `GradScaler` leaves a fused optimiser to skip itself."""
        return bool(getattr(self.optimizer, "found_inf", False)) or all(p.grad is None for p in self.parameters)

    def _gradients(self) -> Iterator[Tensor]:
        return (self.ranks.local(p.grad).to_dense() for p in self.parameters if p.grad is not None)

    def weights(self) -> Tensor:
        return flatten(self.ranks.local(p.detach()) for p in self.parameters)

    def read(self) -> Snapshot:
        state = {
            name: self.ranks.local(value).to_dense().clone(memory_format=torch.contiguous_format)
            for name, value in named_state(self.optimizer, self.parameters).items()
            if value is not None
        }
        buffers = {name: self.module.get_buffer(name).clone() for name in self.buffer_names}
        return Snapshot(self.weights(), state, buffers)

    @torch.no_grad()
    def write(self, snapshot: Snapshot) -> None:
        self.ranks.barrier()
        self.ranks.release()
        self.load(snapshot.state, self.optimizer, self.parameters)
        for name, value in snapshot.buffers.items():
            self.module.get_buffer(name).copy_(value)
        self.ranks.barrier()

    def load(self, state: TrainState, optimizer: torch.optim.Optimizer, parameters: Sequence[Tensor]) -> None:
        """Copy `state` into an optimiser and its parameters: the user's own, or copies of them."""
        for parameter, piece in zip(parameters, unflatten(state.weights, self.shapes), strict=True):
            self.ranks.local(parameter).copy_(piece)
            optimizer.state.pop(parameter, None)
        for name, value in state.optimizer.items():
            place, key = name.split(".")
            parameter = parameters[int(place)]
            optimizer.state[parameter][key] = target = torch.empty_like(value if key == "step" else parameter)
            self.ranks.local(target).copy_(value)


def named_state(optimizer: torch.optim.Optimizer, parameters: Sequence[Tensor]) -> dict[str, Tensor]:
    """Name each of the optimiser's tensors by its parameter's place and its key, as in `0.exp_avg`."""
    return {f"{i}.{key}": value for i, p in enumerate(parameters) for key, value in optimizer.state.get(p, {}).items()}


def _unwrap(model: nn.Module) -> nn.Module:
    """Take off DDP's and `torch.compile`'s wrappers, which cannot be differentiated twice."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return _unwrap(model.module)
    return _unwrap(compiled) if (compiled := getattr(model, "_orig_mod", None)) is not None else model
