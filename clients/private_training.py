"""A round of DP-SGD at a client. It is booked first, and none of its draws follows from the run's seed."""

import math
import secrets
from collections.abc import Iterator

import torch
from torch import Tensor

from fedunlearn.clients.budget import PrivacyBudget
from fedunlearn.clients.local_round import local_update, rows_for
from fedunlearn.clients.site import Site
from fedunlearn.core import lazy
from fedunlearn.core.failures import Cause, Failure
from fedunlearn.core.rows import Rows
from fedunlearn.core.state_dicts import FlatModel
from fedunlearn.core.tensors import flatten, seeded, unflatten
from fedunlearn.errors import Refused
from fedunlearn.methods.dp_sgd import PrivateStep, TrainedPrivately, TrainPrivately
from fedunlearn.methods.noise import GaussianMechanism
from fedunlearn.methods.privacy import Steps
from fedunlearn.models.validation import check_private


def train(site: Site, task: TrainPrivately) -> TrainedPrivately:
    """Train for a round. The loss is not sent, as no noise covers it."""
    asked, local, rows = site.settings.privacy, site.settings.local, rows_for(site, task)
    if not asked.noise:
        raise Refused("private training needs privacy.noise.")
    loaded, batches = site.loaded(task.weights), math.ceil(len(rows) / local.batch_size)
    check_private(site.settings.model.name, loaded.model, site.config.layout)
    steps = Steps(asked.noise, 1 / batches, max(1, math.ceil((task.epochs or local.epochs) * batches)))
    try:
        spent = PrivacyBudget.of(site).spend_on_round(steps, task.ahead)
    except Refused as error:
        raise Failure(str(error), Cause.NO_BUDGET) from None
    step = PrivateStep(len(rows), steps.rate, asked.clip, GaussianMechanism(steps.multiplier))
    update, like = local_update(loaded.parameters, site.settings), flatten(loaded.parameters).detach()
    loaded.model.train()
    with seeded(secrets.randbits(63)):  # with known dropout masks, one more row would change every other row's
        for _ in range(steps.number):
            gradient = step.gradient(_gradients(site, loaded, rows, step.sample()), like)
            parts = unflatten(gradient, [p.shape for p in loaded.parameters])
            update([part.to(p.dtype) for part, p in zip(parts, loaded.parameters, strict=True)])
    conditions = site.conditions(rows, task.round, task.again)
    return TrainedPrivately(weights=loaded.vector(), rows=len(rows), loss=None, spent=spent, **conditions)


def _gradients(site: Site, loaded: FlatModel, rows: Rows, batch: Tensor) -> Iterator[Tensor]:
    """Give each row's gradient. The model and the loss see one row at a time, so neither can mix rows."""
    site.check_time()
    criterion, device = site.config.loss(), loaded.parameters[0].device
    for row in batch[:, None]:
        x, y = lazy.batch(rows.x, row, rows.keys, secrets.randbits(63)), rows.y.index_select(0, row)
        loss = criterion(loaded.model(x.to(device)), y.to(device))
        yield flatten(torch.autograd.grad(loss, loaded.parameters, materialize_grads=True))


HANDLERS = {TrainPrivately: train}
