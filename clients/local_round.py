"""One client's round of plain training, and its optimiser."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from fedunlearn.clients import budget
from fedunlearn.clients.batches import Batches
from fedunlearn.clients.site import Site
from fedunlearn.core import seeding
from fedunlearn.core.failures import Cause, Failure
from fedunlearn.core.messages import Train, Trained
from fedunlearn.core.optimizers import Update, optimizer
from fedunlearn.core.rows import Rows
from fedunlearn.settings.definition import Settings


@dataclass(frozen=True)
class LocalRound:
    site: Site
    task: Train
    batches: Batches
    steps: int
    lane_sizes: tuple[int, ...]
    """As `Lanes.batch_sizes` gives them."""

    @classmethod
    def of(cls, site: Site, task: Train) -> LocalRound:
        budget.refuse_if_private(site, "plain training")
        batches = Batches(site, rows := rows_for(site, task), task.round)
        steps = math.ceil((task.epochs or site.settings.local.epochs) * len(batches))
        return cls(site, task, batches, steps, site.lanes.batch_sizes(len(rows)))

    @property
    def dropout_seed(self) -> int:
        return seeding.seed_for(self.site.settings.batch_seed, "dropout", self.task.round, self.site.id)

    def reply(self, weights: Tensor, loss: float) -> Trained:
        if not math.isfinite(loss):
            raise Failure("its loss diverged; try a lower local.lr", Cause.DIVERGED)
        rows, task = self.batches.rows, self.task
        return Trained(weights=weights, rows=len(rows), loss=loss, **self.site.conditions(rows, task.round, task.again))


def rows_for(site: Site, task: Train) -> Rows:
    if not (rows := site.rows(task.round, task.again)):
        raise Failure("it has no rows to train on", Cause.NO_ROWS)
    return rows


def local_update(parameters: list[Tensor], settings: Settings) -> Update:
    """Make a round's optimiser. FedProx also pulls each step back towards the global model."""
    update = optimizer(parameters, settings.local)
    if settings.strategy != "fedprox":
        return update
    anchors = [p.detach().clone() for p in parameters]

    def pulled(gradients: Sequence[Tensor | None]) -> None:
        pulls = (settings.server.mu * (p.detach() - anchor) for p, anchor in zip(parameters, anchors, strict=True))
        update([pull if g is None else pull + g for g, pull in zip(gradients, pulls, strict=True)])

    return pulled
