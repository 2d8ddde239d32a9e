"""PGA (Halimi et al., 2022): gradient ascent inside a ball around the others' mean model, then more rounds."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_

from fedunlearn.core.tensors import flatten, unflatten
from fedunlearn.methods.aggregators import weighted_mean
from fedunlearn.strategies.unlearners.rivals.base import Lab, Rival

EPOCHS, CLIP = 5, 5.0


@dataclass
class PGA(Rival):
    name = "pga"
    needs_leaver = needs_classes = True
    lr: float = 0.01
    stop: float = 20.0
    """The squared distance from the client's own last model at which the ascent ends. The authors use 2.2."""
    recovery: float = 1 / 3

    def forget(self, lab: Lab) -> Tensor:
        log, (client,) = lab.log, lab.target.whole_clients
        centre = own = lab.weights
        cohort, size = log.cohort(log.rounds), log.layout.weights_size
        if client in cohort and len(cohort) > 1:
            models = log.checkpoint(log.rounds - 1).weights + log.updates(log.rounds).whole(list(range(len(cohort))))
            centre = weighted_mean(models, [0 if name == client else stats.rows for name, stats in cohort.items()])
            own = models[list(cohort).index(client)]
        # A third of the squared distance to a random model: the initial weights, each tensor shuffled.
        start, draw = log.checkpoint(0).weights, torch.Generator().manual_seed(0)
        random = torch.cat(
            [start[log.layout.spans[s]][torch.randperm(s.size, generator=draw)] for s in log.layout.weights]
        )
        radius = float((centre[:size] - random).norm()) / 3**0.5
        weights = lab.at_leaver(ascend, centre, own[:size], radius=radius, lr=self.lr, stop=self.stop)
        return lab.train(weights, lab.share(self.recovery))


def ascend(
    model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]], own: Tensor, radius: float, lr: float, stop: float
) -> None:
    parameters = [p for p in model.parameters() if p.requires_grad]
    centre, optimizer = flatten(parameters).detach(), torch.optim.SGD(parameters, lr, momentum=0.9)
    for x, y in itertools.chain.from_iterable([batches] * EPOCHS):
        optimizer.zero_grad()
        (-F.cross_entropy(model(x), y)).backward()
        clip_grad_norm_(parameters, CLIP)
        optimizer.step()
        away = flatten(parameters).detach() - centre
        weights = centre + away * (radius / away.norm()).clamp(max=1)
        for parameter, values in zip(parameters, unflatten(weights, [p.shape for p in parameters]), strict=True):
            parameter.detach().copy_(values)
        if (weights - own).square().sum() > stop:
            return
