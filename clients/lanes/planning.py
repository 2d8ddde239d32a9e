"""Whether a model trains in lanes, and in how many at once.

A client's bytes must not depend on who trains beside it. So they are those of one fixed number of lanes, and another
number is used only where a trial step shows that it gives the same. Every answer follows from the run's config and the
machine, so all of its workers and sites come to the same.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedunlearn.clients.lanes.stack import Stack
from fedunlearn.clients.lanes.tracing import DROPOUT_SEED, Program, Unsupported, trace
from fedunlearn.core.state_dicts import FlatModel
from fedunlearn.core.tensors import flatten, seeded
from fedunlearn.data.encoding import example
from fedunlearn.settings.run_config import RunConfig
from fedunlearn.system.console import logger


@dataclass(frozen=True)
class Limits:
    widths: range
    """The numbers of lanes that are worth trying."""
    reference: int
    """The number of lanes that fixes the bytes."""
    values: int
    """The most weights and activations in a lane. With more, one client keeps the device busy by itself."""
    copied: int
    """The most weights outside linear layers. Lanes copy those at each step."""


LIMITS = {"cpu": Limits(range(1, 17), 2, 2**20, 2**16), "cuda": Limits(range(16, 17), 16, 2**22, 2**22)}
ROWS = 8
"""Batches are padded to a multiple of this, so that clients of near sizes can share lanes."""
TRIAL_RATE, TOLERANCE = 1000.0, 0.01
"""A trial step is so large that every bit of its gradient shows. It must lie this close to the model's own."""


@dataclass(frozen=True)
class TrialStep:
    """A step on made-up rows, of one batch size."""

    program: Program
    config: RunConfig
    start: Tensor
    x: Tensor
    slopes: Tensor
    """Of the loss, along the outputs."""
    _same: dict[int, bool] = field(default_factory=dict)
    _reference: list[Tensor] = field(default_factory=list)

    def take(self, lanes: int, x: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Take the step in every lane, and give their vectors and their outputs."""
        stack, outputs = Stack(self.config.layout, self.start, [DROPOUT_SEED] * lanes, TRIAL_RATE), list[Tensor]()

        def loss(found: Tensor) -> Tensor:
            outputs.append(found.detach())
            return (found * self.slopes).flatten(1).sum(1)

        stack.step(self.program, torch.stack([self.x if x is None else x] * lanes), loss)
        return stack.vectors(), outputs[0]

    def repeats_in(self, lanes: int) -> bool:
        """Say whether each of so many lanes gives the bytes of the reference."""
        if lanes not in self._same:
            self._same[lanes] = False
            with suppress(RuntimeError):  # a kernel may not take this shape
                self._same[lanes] = all(vector.equal(self._reference[0]) for vector in self.take(lanes)[0])
        return self._same[lanes]


class Lanes:
    def __init__(self, config: RunConfig, loaded: FlatModel) -> None:
        """`loaded` has its initial weights. It is used for trials, so load it anew after any call."""
        settings, self._config, self._loaded = config.settings, config, loaded
        device, self._trials, self._pads = loaded.parameters[0].device, dict[int, TrialStep | None](), True
        self.limits, self._device = LIMITS[device.type], device
        own_code, size = settings.local.train or settings.local.loss, sum(p.numel() for p in loaded.model.parameters())
        # Threads split a tensor by its size, and so round it by the number of lanes.
        if own_code or size > self.limits.values or (settings.threads > 1 and device.type == "cpu"):
            self._trials[ROWS] = None
            return
        self._start, weights = loaded.vector(), config.layout.weights_size
        self._start[:weights] += 0.01 * _noise((weights,), device)  # or a layer that starts at zero would hide the rest

    def batch_sizes(self, rows: int) -> tuple[int, ...]:
        """Give the size in a lane of a client's larger batches and of its smaller; or nothing, if it takes no lane.

        One size means that its batches are padded to it, and that it can share lanes with any client of that size.
        """
        # Without padding, only clients with as many rows can share lanes, and a lane alone is slower than none.
        if not (first := self._trial(ROWS)) or not (self._pads or self._config.settings.data.partition == "iid"):
            return ()
        most = self._config.settings.local.batch_size
        batches = math.ceil(rows / most)
        larger, smaller = math.ceil(rows / batches), rows // batches
        sizes = (min(most, larger + -larger % ROWS),) if self._pads else (larger, smaller)
        values = self._config.layout.size + first.program.activations * sizes[0] // ROWS
        return sizes if values <= self.limits.values and min(sizes) > 1 and all(map(self._trial, sizes)) else ()

    def program(self, size: int) -> Program:
        trial = self._trial(size)
        assert trial
        return trial.program

    def width(self, sizes: Sequence[int], clients: int) -> int:
        """Choose how many lanes to run for so many waiting clients. It is more than that only where fewer differ."""
        trials = [trial for size in sizes if (trial := self._trial(size))]
        fitting = (width for width in reversed(self.limits.widths) if width <= clients)
        return next((width for width in fitting if all(t.repeats_in(width) for t in trials)), self.limits.reference)

    def _trial(self, size: int) -> TrialStep | None:
        if size not in self._trials:
            try:
                with seeded(0):
                    self._trials[size] = self._checked(size)
            except MemoryError, torch.OutOfMemoryError:  # another worker might not run out
                raise
            except Exception as error:  # whatever is wrong, the model's own forward pass will do
                logger.debug("Clients train one by one at a batch size of %d: %s", size, error)
                self._trials[size] = None
        return self._trials[size]

    def _checked(self, size: int) -> TrialStep:
        config, loaded, layout = self._config, self._loaded, self._config.layout
        x = example(config.data, 2 * size).to(self._device)
        loaded.load(self._start)
        earlier = trace(loaded.model, layout, x[:size].clone())[1]
        loaded.load(self._start)
        program, outputs = trace(loaded.model, layout, x[:size].clone())
        if not outputs.equal(earlier):
            raise Unsupported("it gives other outputs each time")
        if (
            sum(spec.size for slot, spec in enumerate(layout.weights) if slot not in program.matrices)
            > self.limits.copied
        ):
            raise Unsupported("lanes would spend their time in copying its weights")
        trial = TrialStep(program, config, self._start, x[:size], _noise(outputs.shape, self._device))
        state = loaded.model.state_dict(keep_vars=True)
        own = [state[spec.names[0]] for spec in layout.weights]
        gradients = torch.autograd.grad((outputs * trial.slopes).sum(), own)
        vectors, found = trial.take(self.limits.reference)
        moved, weights = vectors[0] - self._start, layout.weights_size
        pairs = (found[0], outputs), (moved[:weights] / -TRIAL_RATE, flatten(gradients))
        statistics = moved[weights:], (loaded.vector() - self._start)[weights:]
        if not all((ours - true).norm() <= TOLERANCE * true.norm() for ours, true in (*pairs, statistics)):
            raise Unsupported("its step in a lane is not its own")
        trial._reference.append(vectors[0].clone())
        trial._same[self.limits.reference] = True
        if not all(vector.equal(vectors[0]) for vector in vectors):
            raise Unsupported("its bytes depend on its lane")
        if size == ROWS:  # padding is harmless only to a model whose rows do not affect each other
            other = torch.cat([x[: size // 2], 1 - x[size : size + size // 2]])
            same = trial.take(self.limits.reference, other)[1][:, : size // 2].equal(found[:, : size // 2])
            self._pads = same and not layout.statistics
        return trial


def _noise(shape: Sequence[int], device: torch.device) -> Tensor:
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).to(device)
