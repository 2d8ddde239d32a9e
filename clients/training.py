"""A round of local training, and the other tasks that need the client's rows."""

import itertools
import secrets
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedunlearn.clients import budget, side_by_side
from fedunlearn.clients.batches import Batches
from fedunlearn.clients.local_round import LocalRound, local_update
from fedunlearn.clients.site import Site
from fedunlearn.core import state_dicts
from fedunlearn.core.messages import Described, Evaluate, Evaluated, Locate, Located, Redescribe, Train, Trained
from fedunlearn.core.tensors import flatten, seeded
from fedunlearn.data.client_data import FileData
from fedunlearn.errors import FedUnlearnError
from fedunlearn.system import plugins

USE_PRIVACY = "Set privacy.noise in place of local.train."


def train(site: Site, task: Train) -> Trained:
    return train_alone(LocalRound.of(site, task))


def train_alone(work: LocalRound) -> Trained:
    if work.lane_sizes:
        (weights,), (loss,) = side_by_side.train([work])
        return work.reply(weights.clone(), loss)
    site, task, local = work.site, work.task, work.site.settings.local
    loaded, own = site.loaded(task.weights), plugins.load(local.train, site.config.home) if local.train else None
    model = loaded.model.train() if own or not loaded.model.training else loaded.model
    criterion = site.config.loss()
    # A user's function may draw noise, which the server could take off again if it knew the seed.
    with seeded(secrets.randbits(63) if own and budget.is_real(site) else work.dropout_seed):
        loss = own(model, work.batches, local) if own else descend(loaded, work.batches, criterion, work.steps)
    if own and not task.again and any(hasattr(p, "summed_grad") for p in loaded.parameters):
        raise FedUnlearnError(f'"{local.train}" uses Opacus, whose noise would be seeded and unbooked. {USE_PRIVACY}')
    if loss is None:
        raise FedUnlearnError(f'"{local.train}" must return its mean training loss')
    weights = state_dicts.to_vector(model.state_dict(), site.config.layout) if own else loaded.vector()
    return work.reply(weights, float(loss))


def descend(
    loaded: state_dicts.FlatModel, batches: Batches, criterion: Callable[[Tensor, Tensor], Tensor], steps: int
) -> float:
    """Train, and return the mean loss."""
    settings, model, parameters = batches.site.settings, loaded.model, loaded.parameters
    update, total, seen = local_update(parameters, settings), torch.zeros((), device=parameters[0].device), 0
    endless = itertools.chain.from_iterable(itertools.repeat(batches))
    for x, y in itertools.islice(endless, steps):
        loss = criterion(forward(model, x), y)
        update(torch.autograd.grad(loss, parameters, allow_unused=True))
        total.add_(loss.detach(), alpha=len(y))
        seen += len(y)
    return float(total) / seen


def locate(site: Site, task: Locate) -> Located:
    site.check_rows(task.names)
    return site.data.locate(task.names)


def describe(site: Site, task: Redescribe) -> Described:
    if not isinstance(site.data, FileData):
        raise FedUnlearnError("its rows are a part of one source, so they are described with everyone's")
    return Described(data=site.data.describe())


def evaluate(site: Site, task: Evaluate) -> Evaluated:
    if budget.insists(site):  # the server's settings say which rows are held out
        return Evaluated(rows=0, sums=flatten(site.config.task.zeros().values()))
    return site.evaluate(site.model(task.weights))


def forward(model: nn.Module, x: Tensor) -> Tensor:
    """Run the model on a batch. One row has no variance, so BatchNorm then uses its running statistics."""
    modules = model.modules() if len(x) == 1 else ()
    norms = [module for module in modules if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training]
    for norm in norms:
        norm.eval()
    try:
        logits: Tensor = model(x)
    finally:
        for norm in norms:
            norm.train()
    return logits
