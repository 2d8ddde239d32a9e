"""Recording a model's forward pass once, as operations that can then be run in lanes."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedunlearn.clients.lanes import operations
from fedunlearn.clients.lanes.effects import side_effects
from fedunlearn.clients.lanes.operations import RULES, Operation, Pass, Slot, mapped
from fedunlearn.core.layout import Layout

FORM = {"shape", "size", "dim", "ndim", "__len__", "numel", "dtype", "device", "is_floating_point"}
"""What a model may ask of a tensor. Anything about its values could make another batch take another path."""
IN_PLACE: dict[str, Callable[..., Tensor]] = {"relu_": Tensor.relu, "add_": Tensor.add, "mul_": Tensor.mul}
DROPOUT_SEED = 0


class Unsupported(Exception):
    """The model does something that lanes cannot."""


@dataclass(frozen=True)
class Program:
    """A forward pass on batches of one size. Its first slots hold the layout's tensors and then the inputs."""

    operations: Sequence[Operation]
    constants: Mapping[int, Tensor]
    output: int
    matrices: frozenset[int]
    """The slots of the weights that only linear layers use."""
    activations: int
    """How many values a lane computes."""

    def run(self, state: Pass, tensors: Sequence[Tensor], x: Tensor) -> Tensor:
        values = dict(enumerate([*tensors, x])) | {i: c.expand(len(x), *c.shape) for i, c in self.constants.items()}

        def value(slot: Slot) -> Tensor:
            return values[slot.index]

        for op in self.operations:
            result = op.rule(state, op, *mapped(op.arguments, Slot, value), **mapped(op.options, Slot, value))
            values.update(zip(op.results, [result] if isinstance(result, Tensor) else result, strict=True))
        return values[self.output]


def trace(model: nn.Module, layout: Layout, x: Tensor) -> tuple[Program, Tensor]:
    """Run the model in training mode, and return its program and its outputs."""
    state = model.train().state_dict(keep_vars=True)
    tensors = [state[spec.names[0]] for spec in layout.spans]
    if any(spec.dtype != "float32" for spec in layout.weights) or any(t._backward_hooks for t in tensors):
        raise Unsupported("its weights are not plain float32")
    with _Recorder([*tensors, x], range(len(layout.weights), len(tensors))) as recorder, side_effects(model) as effects:
        outputs = model(x)
    if recorder.refused or effects or id(outputs) not in recorder.slots:
        raise Unsupported(recorder.refused or ", and ".join(effects) or "its outputs owe nothing to its weights")
    uses, output = Counter[int](), recorder.slots[id(outputs)]
    for op in recorder.operations:
        mapped((op.arguments, op.options), Slot, lambda slot: uses.update([slot.index]))
    in_products = Counter(op.arguments[1].index for op in recorder.operations if op.rule is operations.linear)
    matrices = frozenset(slot for slot in range(len(layout.weights)) if in_products[slot] == uses[slot] > 0)
    uses[output] += 1
    program = Program(_pooling_first(recorder.operations, uses), recorder.constants, output, matrices, recorder.values)
    return program, outputs


class _Recorder(TorchFunctionMode):
    def __init__(self, tensors: Sequence[Tensor], statistics: range) -> None:
        super().__init__()
        self._tensors, self._statistics = list(tensors), statistics
        self.slots = {id(tensor): index for index, tensor in enumerate(tensors)}
        self.operations, self.constants, self.values = list[Operation](), dict[int, Tensor](), 0
        self.refused = ""
        """The first call that has no rule. It is noted and not raised, as the model might catch an error."""
        self._dropout = Pass([torch.Generator().manual_seed(DROPOUT_SEED)], frozenset())

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, given = kwargs or {}, list[Tensor]()
        mapped((args, kwargs), Tensor, given.append)
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__  # type: ignore[attr-defined]
        constant = all(id(t) not in self.slots or self.slots[id(t)] in self.constants for t in given)
        if "generator" in kwargs:
            self.refused = "it draws random numbers"
        if self.refused or name in FORM or (constant and not (name.endswith("_") and name[0] != "_")):
            return func(*args, **kwargs)
        rule = RULES.get(name.removesuffix("_") if name in IN_PLACE else name)
        if name == "add_" and self.slots.get(id(args[0])) in self._statistics:
            rule = operations.count
        if not rule or constant or not torch.is_grad_enabled() or kwargs.get("max_norm") or "out" in kwargs:
            self.refused = f"it calls {name}"
            return func(*args, **kwargs)
        arguments, options = mapped((args, kwargs), Tensor, self._slot)
        op = Operation(rule, IN_PLACE.get(name, func), arguments, options, (), (), torch.float32)
        if rule is operations.dropout:  # with the masks that a lane would draw
            result = rule(self._dropout, op, args[0][None], *args[1:], **kwargs)[0]
        else:
            result = func(*args, **kwargs)
        results = [result] if isinstance(result, Tensor) else list(result)
        if rule in (operations.reshape, operations.convert) and result is args[0]:
            return result
        self.values += 0 if rule is operations.reshape else sum(tensor.numel() for tensor in results)
        slots = tuple(self._new_slot(tensor) for tensor in results)
        self.operations.append(replace(op, results=slots, shape=tuple(results[0].shape), dtype=results[0].dtype))
        return result

    def _slot(self, tensor: Tensor) -> Slot:
        if id(tensor) not in self.slots:
            self.constants[self._new_slot(tensor)] = tensor
            self.refused = self.refused or ("part of it runs outside torch's own functions" * tensor.requires_grad)
        return Slot(self.slots[id(tensor)])

    def _new_slot(self, tensor: Tensor) -> int:
        self.slots[id(tensor)] = len(self._tensors)
        self._tensors.append(tensor)  # so that no other tensor gets its id
        return self.slots[id(tensor)]


def _pooling_first(recorded: Sequence[Operation], uses: Counter[int]) -> list[Operation]:
    """Move each ReLU behind the max pooling that follows it. The result is the same, from a quarter of the values."""
    ordered = list(recorded)
    for place, (relu, pool) in enumerate(itertools.pairwise(recorded)):
        follows = pool.arguments[:1] == (Slot(relu.results[0]),) and uses[relu.results[0]] == 1
        if relu.rule is operations.relu and pool.function.__name__ == "max_pool2d" and follows:
            ordered[place] = replace(pool, arguments=(relu.arguments[0], *pool.arguments[1:]), results=relu.results)
            ordered[place + 1] = replace(relu, arguments=pool.arguments[:1], results=pool.results)
    return ordered
