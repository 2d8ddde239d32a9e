"""A round of local training, and scoring the global model."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clients.site import Site
from fedunlearn import compute, draws
from fedunlearn.data.rows import Rows
from fedunlearn.errors import FedUnlearnError
from fedunlearn.messages import DIVERGED, NO_ROWS, Body, CheckRows, Evaluate, Evaluated, Redo, Redone, Train, Trained
from fedunlearn.models import inference, state
from fedunlearn.optimizers import optimizer


def train(site: Site, task: Train) -> Trained:
    rows, settings = site.rows(task.round, task.again), site.settings
    if not rows:
        raise FedUnlearnError(NO_ROWS)
    model = site.model(task.weights).train()
    parameters: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
    update, device = optimizer(parameters, settings.local), parameters[0].device
    total = torch.zeros((), device=device)
    with compute.seeded(draws.seed_for(settings.seed, "dropout", task.round, site.id)):
        for batch in _batches(site, rows, task.round):
            site.check_time()
            loss = F.cross_entropy(_forward(model, rows.x[batch].to(device)), rows.y[batch].to(device))
            model.zero_grad()
            loss.backward()
            update([p.grad for p in parameters])
            total += loss.detach() * len(batch)
    mean = float(total) / (len(rows) * settings.local.epochs)
    if not math.isfinite(mean):
        raise FedUnlearnError(DIVERGED)
    return Trained(weights=state.flatten(model.state_dict(), site.brief.layout), rows=len(rows), loss=mean)


def redo(site: Site, task: Redo) -> Redone:
    done = {
        number: train(replace(site, started=time.monotonic()), Train(round=number, again=True, weights=start))
        for number, start in zip(task.rounds, task.starts, strict=True)
        if site.rows(number, again=True)
    }
    weights = torch.stack([reply.weights for reply in done.values()]) if done else task.starts[:0]
    return Redone(
        rounds=list(done), weights=weights, rows=[r.rows for r in done.values()], losses=[r.loss for r in done.values()]
    )


def check_rows(site: Site, task: CheckRows) -> Body:
    site.check_rows(task.ids)
    return Body()


def evaluate(site: Site, task: Evaluate) -> Evaluated:
    rows = site.kept(site.holding.held_out)
    return Evaluated(rows=len(rows), correct=inference.correct(site.model(task.weights), rows))


def _batches(site: Site, rows: Rows, number: int) -> Iterator[Tensor]:
    """Batches of near-equal size, so that no round ends on a full step from a handful of rows."""
    local = site.settings.local
    for epoch in range(local.epochs):
        order = draws.order(rows.keys, site.settings.seed, "shuffle", number, site.id, epoch)
        yield from torch.from_numpy(order).tensor_split(math.ceil(len(rows) / local.batch_size))


def _forward(model: nn.Module, x: Tensor) -> Tensor:
    """One row has no variance, so BatchNorm then uses its running statistics."""
    norms = (
        [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm) and m.training]
        if len(x) == 1
        else []
    )
    for norm in norms:
        norm.eval()
    logits: Tensor = model(x)
    for norm in norms:
        norm.train()
    return logits
