"""A classifier as two halves: a feature extractor, and everything from one module onwards."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from fedunlearn.core.inference import logits
from fedunlearn.core.lazy import Lazy
from fedunlearn.errors import Refused, suggest

MAX_FEATURES = 4096
"""A release holds a second moment, whose size is the square of this."""


class Overlaid(nn.Module):
    """A model with something put on top of its weights, which whoever has the file can take off."""

    @abstractmethod
    def unfiltered(self) -> nn.Module:
        """Copy the model as its weights alone make it."""


@dataclass(frozen=True)
class FeatureSplit:
    model: nn.Module
    name: str
    """The module whose input is the features."""
    shape: tuple[int, ...]
    example: Tensor
    is_head: bool
    """Whether that module's output is the logits."""
    dtype: torch.dtype = torch.float32
    """The type that the module takes. Outside the model, features and logits are float32."""

    def features(self, x: Tensor | Lazy) -> Tensor:
        seen: list[Tensor] = []

        def record(features: Tensor) -> Tensor:
            seen.append(features.flatten(1).float().cpu())
            return features

        with rewrite_input(self.model.get_submodule(self.name), record):
            logits(self.model, x)
        return torch.cat(seen)

    def classify(self, features: Tensor) -> Tensor:
        features = features.view(-1, *self.shape).to(self.dtype)
        if self.is_head:
            return cast(Tensor, self.model.get_submodule(self.name)(features)).float()
        with rewrite_input(self.model.get_submodule(self.name), lambda _: features):
            return cast(Tensor, self.model(self.example[:1].expand(len(features), *self.example.shape[1:]))).float()


@torch.no_grad()
def find_split(model: nn.Module, example: Tensor, name: str | None = None, setting: str = "") -> FeatureSplit:
    """Split a model at the module that a `setting` names, or else at the last linear layer that runs.

    `example` is two different rows.
    """
    modules = dict(model.eval().named_modules())
    if name and name not in modules:
        raise Refused(f'{setting} names "{name}", which is not a module of the model.{suggest(name, modules)}')
    example = example.to(next(model.parameters()).device)
    calls, output = _trace(model, example, {n: m for n, m in modules.items() if n == name or isinstance(m, nn.Linear)})
    linear = [called for called, _, _ in calls if isinstance(modules[called], nn.Linear)]
    if not name and not linear:
        raise Refused(f"the model has no linear layer to put a filter in front of. Name a module in {setting}.")
    name = name or linear[-1]
    mine = [(inputs, result) for called, inputs, result in calls if called == name]
    unusable = f'the model cannot be split at "{name}": {{}}. Name another module in {setting}.'
    if len(mine) != 1:
        raise Refused(unusable.format(f"it runs {len(mine)} times for each batch"))
    inputs, result = mine[0]
    features = inputs[0] if inputs else None
    if not isinstance(features, Tensor) or not features.is_floating_point() or len(features) != len(example):
        raise Refused(unusable.format("its input is not a vector of features for each row"))
    if features[0].numel() > MAX_FEATURES:
        raise Refused(unusable.format(f"it has {features[0].numel()} features, and the limit is {MAX_FEATURES}"))
    with rewrite_input(model.get_submodule(name), lambda _: features):
        if not torch.allclose(model(example.flip(0)), output, atol=1e-5):
            raise Refused(unusable.format("part of the input reaches the logits around it"))
    return FeatureSplit(model, name, tuple(features.shape[1:]), example, result is output, features.dtype)


def rewrite_input(module: nn.Module, change: Callable[[Tensor], Tensor]) -> torch.utils.hooks.RemovableHandle:
    return module.register_forward_pre_hook(partial(_change_first, change))  # unlike a closure, it can be copied


def _change_first(change: Callable[[Tensor], Tensor], module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return (change(inputs[0]), *inputs[1:])


def _trace(model: nn.Module, x: Tensor, watched: dict[str, nn.Module]) -> tuple[list[tuple[str, Any, Any]], Tensor]:
    """Run the model, and return each call of a watched module, with its inputs and result, and then the output."""
    calls: list[tuple[str, Any, Any]] = []
    with ExitStack() as hooks:
        for name, module in watched.items():
            hooks.enter_context(module.register_forward_hook(lambda _, *call, name=name: calls.append((name, *call))))
        return calls, model(x)
