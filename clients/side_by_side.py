"""Training clients' rounds in lanes, and choosing which of them go together."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from fedunlearn.clients.lanes.stack import Stack
from fedunlearn.clients.local_round import LocalRound, local_update
from fedunlearn.system import compute

SHORTEST = 0.7
"""A lane is idle once its client is done, so clients go together only if each has this share of the most steps."""


def groups(waiting: Iterable[LocalRound]) -> Iterator[list[LocalRound]]:
    """Split rounds that all take lanes into groups that can be trained together."""
    alike: dict[Hashable, list[LocalRound]] = defaultdict(list)
    for work in waiting:
        padded = len(work.lane_sizes) == 1
        alike[id(work.task), work.lane_sizes, padded or len(work.batches.rows)].append(work)
    for rest in alike.values():
        rest.sort(key=lambda work: -work.steps)
        while rest:
            first, lanes = rest[0], rest[0].site.lanes
            near = sum(work.steps >= SHORTEST * first.steps for work in rest[: lanes.limits.widths[-1]])
            count = min(near, lanes.width(first.lane_sizes, near))
            yield rest[:count]
            del rest[:count]


def train(group: Sequence[LocalRound]) -> tuple[Tensor, list[float]]:
    """Train a group, and give each client's weights and mean loss. Spare lanes repeat the first client's work."""
    first, site = group[0], group[0].site
    settings, local, device = site.settings, site.settings.local, compute.device(site.settings)
    spare = site.lanes.width(first.lane_sizes, len(group)) - len(group)
    seeds, task = [work.dropout_seed for work in group] + [0] * spare, site.config.task
    plain = local.optimizer == "sgd" and not (local.momentum or local.weight_decay or settings.strategy == "fedprox")
    optimizer = local.lr if plain else partial(local_update, settings=settings)
    stack = Stack(site.config.layout, first.task.weights.to(device), seeds, optimizer)
    sources, deadline = list(map(_endless_batches, group)), time.monotonic() + settings.timeout * len(group)
    losses, counts, early = list[Tensor](), list[Tensor](), dict[int, Tensor]()
    for step, batches in enumerate(itertools.islice(zip(*sources, strict=True), first.steps), 1):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still working after the timeout of {settings.timeout:g} s")
        xs, ys, own = zip(*batches, *[batches[0]] * spare, strict=True)
        x, y, rows = torch.stack(xs).to(device), torch.stack(ys).to(device), torch.tensor(own)
        loss = partial(task.lane_losses, targets=y, rows=rows)
        losses.append(stack.step(site.lanes.program(x.shape[1]), x, loss))
        counts.append(rows)
        early |= {
            lane: stack.vectors()[lane].clone() for lane, work in enumerate(group) if work.steps == step < first.steps
        }
    weights = stack.vectors()[: len(group)]
    for lane, vector in early.items():
        weights[lane] = vector
    by_lane = zip(group, torch.stack(losses, 1).tolist(), torch.stack(counts, 1).tolist(), strict=False)
    return weights, [math.sumprod(own[: w.steps], n[: w.steps]) / sum(n[: w.steps]) for w, own, n in by_lane]


def _endless_batches(work: LocalRound) -> Iterator[tuple[Tensor, Tensor, int]]:
    padded = work.lane_sizes[0] if len(work.lane_sizes) == 1 else 0
    return itertools.chain.from_iterable(work.batches.epoch(number, padded) for number in itertools.count())
