"""Where each tensor that training changes lies in one flat float32 vector: weights first, then statistics."""

import itertools
import math
from functools import cached_property

from pydantic import BaseModel


class TensorSpec(BaseModel, frozen=True):
    names: tuple[str, ...]
    """The tensor's names: more than one where weights are tied."""
    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        """The tensor's height as a matrix."""
        return self.shape[0] if self.shape else 1


class Layout(BaseModel, frozen=True):
    weights: tuple[TensorSpec, ...]
    statistics: tuple[TensorSpec, ...]
    """Buffers that a forward pass updates, such as BatchNorm's."""
    frozen_sha256: str
    """The hash of every other tensor. These are stored once and never sent."""

    @cached_property
    def spans(self) -> dict[TensorSpec, slice]:
        specs = self.weights + self.statistics
        ends = itertools.accumulate(spec.size for spec in specs)
        return {spec: slice(end - spec.size, end) for spec, end in zip(specs, ends, strict=True)}

    @cached_property
    def by_name(self) -> dict[str, TensorSpec]:
        return {name: spec for spec in self.spans for name in spec.names}

    @cached_property
    def size(self) -> int:
        return sum(spec.size for spec in self.spans)

    @cached_property
    def weights_size(self) -> int:
        return sum(spec.size for spec in self.weights)

    @cached_property
    def layers(self) -> list[tuple[TensorSpec, ...]]:
        """The weights as matrices: each with its bias, if it has one, as a last column."""
        named = {spec.names[0]: spec for spec in self.weights}
        biases = {}
        for name, spec in named.items():
            bias = named.get("bias".join(name.rsplit("weight", 1)))
            if len(spec.shape) > 1 and bias and bias.shape == spec.shape[:1]:
                biases[spec] = bias
        joined = set(biases.values())
        return [(s, biases[s]) if s in biases else (s,) for s in self.weights if s not in joined]
