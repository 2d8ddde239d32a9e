"""Where each tensor that training changes lies in one flat float32 vector: weights first, then statistics."""

import itertools
import math
from functools import cached_property

from pydantic import BaseModel


class Slot(BaseModel, frozen=True):
    names: tuple[str, ...]
    """More than one where weights are tied."""
    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        """Its height as a matrix."""
        return self.shape[0] if self.shape else 1


class Layout(BaseModel, frozen=True):
    weights: tuple[Slot, ...]
    statistics: tuple[Slot, ...]
    """Buffers that a forward pass updates, such as BatchNorm's."""
    frozen_sha256: str
    """Of every other tensor. These are stored once and never sent."""

    @cached_property
    def spans(self) -> dict[Slot, slice]:
        slots = self.weights + self.statistics
        ends = itertools.accumulate(slot.size for slot in slots)
        return {slot: slice(end - slot.size, end) for slot, end in zip(slots, ends, strict=True)}

    @cached_property
    def size(self) -> int:
        return sum(slot.size for slot in self.spans)

    @cached_property
    def weights_size(self) -> int:
        return sum(slot.size for slot in self.weights)

    @cached_property
    def layers(self) -> list[tuple[Slot, ...]]:
        """The weights as matrices: each with its bias, if it has one, as a last column."""
        named = {slot.names[0]: slot for slot in self.weights}
        biases = {}
        for name, slot in named.items():
            bias = named.get("bias".join(name.rsplit("weight", 1)))
            if len(slot.shape) > 1 and bias and bias.shape == slot.shape[:1]:
                biases[slot] = bias
        joined = set(biases.values())
        return [(s, biases[s]) if s in biases else (s,) for s in self.weights if s not in joined]
