"""Making a user's model map rows to logits, whatever it returns. Hooks do it, so its tensors keep their names."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fedunlearn.core.task import Task
from fedunlearn.errors import Refused
from fedunlearn.system import plugins

Ending = Literal["logits", "softmax", "sigmoid"]
TRIALS = 20


class Misfit(Exception):
    """A model's output holds no one score for each class."""


@dataclass(frozen=True)
class Output:
    """Where a model's scores lie in what it returns, and what they are."""

    member: int | str | None
    shape: tuple[int, ...]
    """That of a row's scores."""
    single: bool = False
    """Whether one score stands for the second of two classes."""
    ending: Ending = "logits"

    def scores(self, returned: Any) -> Tensor:
        scores: Tensor = _members(returned)[self.member]
        if scores.dim() <= len(self.shape):  # a bare `squeeze()` also takes away the batch's axis, where it has one row
            scores = scores.reshape(-1, *self.shape)
        return scores.float()

    def logits(self, returned: Any) -> Tensor:
        scores = self.scores(returned)
        if self.ending == "softmax":
            return scores.clamp(min=torch.finfo(scores.dtype).tiny).log()
        scores = scores.logit(1e-7) if self.ending == "sigmoid" else scores
        return torch.cat([torch.zeros_like(scores), scores], 1) if self.single else scores


@dataclass(frozen=True)
class ToLogits:
    """A forward hook. A model may return one thing while it trains and another when it does not."""

    evaluating: Output
    training: Output

    def __call__(self, model: nn.Module, inputs: object, returned: Any) -> Tensor:
        return (self.training if model.training else self.evaluating).logits(returned)


def unwrapped(name: str, model: nn.Module) -> nn.Module:
    """Take a model out of any `DataParallel`, as a client has one device, and refuse one that cannot be adapted."""
    model = _without_data_parallel(model)
    if isinstance(model, torch.jit.ScriptModule):
        raise Refused(
            f'"{name}" returned a TorchScript module, whose layers cannot be reached to forget or to export. '
            "Return the model as it is before torch.jit.script or torch.jit.trace."
        )
    given = plugins.signature(model.forward).parameters.values()
    required = [p.name for p in given if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if len(required) > 1:
        raise Refused(
            f'the model "{name}" needs {len(required)} inputs ({", ".join(required)}), but a model is given one. '
            "Join them into one tensor and take it apart in `forward`, or work out masks and lengths there."
        )
    return model


def adapt(model: nn.Module, x: Tensor, task: Task) -> None:
    """Add the hooks that a model needs, if any, as found by running it on `x`. It is left in evaluation mode."""
    try:
        returned = model.eval()(x)
    except RuntimeError:
        if not x.is_floating_point() or next(model.parameters(), x).dtype == x.dtype:
            raise
        model.register_forward_pre_hook(_as_its_weights)
        returned = model(x)
    evaluating = _only(_fitting(returned, len(x), task))
    with _restoring(model):
        trained, needed = model.train()(x), _reached(evaluating.scores(returned))
        fitting = _fitting(trained, len(x), task)
        # Beside its main head's scores, a model may give those of others that only help it train.
        main = next((output for output in fitting if _reached(output.scores(trained)) >= needed), fitting[0])
        training = replace(main, ending=_ending(model, x, main, trained))
    evaluating = replace(evaluating, ending=_ending(model.eval(), x, evaluating, returned))
    for ending in {training.ending, evaluating.ending} - {"logits", *task.endings}:
        raise Misfit(f'it ends in a {ending}, which does not suit task = "{task.schema.task}". Leave that out')
    plain = training == evaluating == Output(None, task.output_shape) and returned.dtype == torch.float32
    if not plain or model(x[:1]).dim() != 1 + len(task.output_shape):
        model.register_forward_hook(ToLogits(evaluating, training))


def is_adapted(model: nn.Module) -> bool:
    return any(isinstance(hook, ToLogits) for hook in model._forward_hooks.values())


def needs_logits(returned: Any, rows: int, task: Task) -> str:
    """Say what a model should have returned, and what it did."""
    tensors = [value for value in _members(returned).values() if isinstance(value, Tensor)]
    got = " and ".join(f"{t.dtype} of shape {tuple(t.shape)}" for t in tensors) or f"a {type(returned).__name__}"
    classes = len(task.schema.classes)
    need = f"{rows} rows and {classes} classes need logits" if classes else f"{rows} rows need outputs"
    return f"{need} of shape {(rows, *task.output_shape)}, but it returns {got}"


def _without_data_parallel(model: nn.Module) -> nn.Module:
    if isinstance(model, nn.DataParallel):
        return _without_data_parallel(model.module)
    for name, child in [*model.named_children()]:
        if (inner := _without_data_parallel(child)) is not child:
            setattr(model, name, inner)
    return model


def _as_its_weights(model: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].to(next(model.parameters()).dtype)


def _members(returned: Any) -> Mapping[Any, Any]:
    if isinstance(returned, Tensor):
        return {None: returned}
    if isinstance(returned, tuple | list):
        return dict(zip(getattr(returned, "_fields", range(len(returned))), returned, strict=True))
    return returned if isinstance(returned, Mapping) else getattr(returned, "__dict__", {})


def _fitting(returned: Any, rows: int, task: Task) -> list[Output]:
    """List the members of an output that could be the scores: the one called `logits`, or those of the right shape."""
    members = {key: value for key, value in _members(returned).items() if isinstance(value, Tensor)}
    members = {"logits": members["logits"]} if "logits" in members else members
    width, *sides = task.output_shape
    single, shapes = width == 2 and "softmax" in task.endings, {(rows, width, *sides): width}
    if single or width == 1:
        shapes |= {(rows, 1, *sides): 1, (rows, *sides): 1}
    found = [
        Output(key, (shapes[t.shape], *sides), shapes[t.shape] < width)
        for key, t in members.items()
        if t.shape in shapes and t.is_floating_point()
    ]
    found = [output for output in found if output.member == "out"] or found  # torchvision's name, beside "aux"
    if not found:
        raise Misfit(needs_logits(returned, rows, task))
    return found


def _only(fitting: list[Output]) -> Output:
    if len(fitting) > 1:
        raise Misfit(
            f"the members {' and '.join(repr(output.member) for output in fitting)} of its output could each be the "
            'logits. Return those alone, or in a dict under "logits"'
        )
    return fitting[0]


def _reached(scores: Tensor) -> set[int]:
    """Find the parameters that some scores depend on, by following the graph that made them."""
    seen, waiting = set(), [scores.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [before for before, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


@torch.no_grad()
def _ending(model: nn.Module, x: Tensor, output: Output, returned: Any) -> Ending:
    """Tell probabilities from logits: only they stay between 0 and 1 however the weights are moved."""
    weights, generator = [p for p in model.parameters() if p.requires_grad], torch.Generator().manual_seed(0)
    seen = [output.scores(returned)]
    while weights and len(seen) <= TRIALS and not ((seen[-1] < 0) | (seen[-1] > 1)).any():
        with _restoring(model, weights=True):
            for weight in weights:  # by more each time, as a deep model overflows early and a shallow one moves late
                weight.add_(torch.randn(weight.shape, generator=generator).to(weight), alpha=2.0 ** (len(seen) / 2 - 5))
            seen.append(output.scores(model(x)))
    scores = torch.stack([each for each in seen if each.isfinite().all()] or seen[:1])
    if len(scores) < 2 or not scores.any() or any(((each < 0) | (each > 1)).any() for each in seen):
        return "logits"
    if output.shape[0] > 1 and ((scores.sum(2) - 1).abs() < 0.02).all():
        return "softmax"
    if ((scores.sum(1) - 1).abs() < 0.02).all():
        raise Misfit("it takes a softmax over the rows of a batch, not over the classes. Leave the softmax out")
    return "sigmoid"


@contextmanager
def _restoring(model: nn.Module, weights: bool = False) -> Iterator[None]:
    """Put back a model's buffers, which a forward pass may replace, and with `weights` the parameters that train."""

    def tensors() -> dict[str, Tensor]:
        return dict(model.named_buffers()) | {n: p for n, p in model.named_parameters() if weights and p.requires_grad}

    before = {name: tensor.detach().clone() for name, tensor in tensors().items()}
    try:
        yield
    finally:
        for name, tensor in tensors().items():
            tensor.data = before.get(name, tensor.data)
