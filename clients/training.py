"""A round of local training, and the other tasks that need the client's rows."""

import itertools
import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fedunlearn.clients import budget
from fedunlearn.clients.site import Site
from fedunlearn.core import lazy, seeding, state_dicts
from fedunlearn.core.failures import Cause, Failure
from fedunlearn.core.messages import Described, Evaluate, Evaluated, Locate, Located, Redescribe, Train, Trained
from fedunlearn.core.optimizers import Update, optimizer
from fedunlearn.core.rows import Rows
from fedunlearn.core.tensors import flatten, seeded
from fedunlearn.data.client_data import FileData
from fedunlearn.errors import FedUnlearnError
from fedunlearn.settings.definition import Settings
from fedunlearn.system import compute, plugins

USE_PRIVACY = "Set privacy.noise in place of local.train."


@dataclass(frozen=True)
class Batches:
    """A client's batches. Each pass is the next epoch, whose order and augmentation depend on seed, round and client.

    Batches are of near-equal size, so that no round ends on a full step from a handful of rows.
    """

    site: Site
    rows: Rows
    round: int
    _epochs: Iterator[int] = field(default_factory=itertools.count)

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / self.site.settings.local.batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        site, device, epoch = self.site, compute.device(self.site.settings), next(self._epochs)
        rows, seed, when = self.rows, site.settings.batch_seed, (self.round, site.id, epoch)
        order = seeding.order(rows.keys, seed, "shuffle", *when)
        for batch in torch.from_numpy(order).tensor_split(len(self)):
            site.check_time()
            yield lazy.batch(rows.x, batch, rows.keys, seed, *when).to(device), rows.y.index_select(0, batch).to(device)


def train(site: Site, task: Train) -> Trained:
    budget.refuse_if_private(site, "plain training")
    rows, local = rows_for(site, task), site.settings.local
    loaded, batches = site.loaded(task.weights), Batches(site, rows, task.round)
    own = plugins.load(local.train, site.config.home) if local.train else None
    model = loaded.model.train() if own or not loaded.model.training else loaded.model
    criterion = site.config.loss()
    seed = seeding.seed_for(site.settings.batch_seed, "dropout", task.round, site.id)
    # A user's function may draw noise, which the server could take off again if it knew the seed.
    with seeded(secrets.randbits(63) if own and budget.is_real(site) else seed):
        loss = own(model, batches, local) if own else descend(loaded, batches, criterion, task.epochs or local.epochs)
    if own and not task.again and any(hasattr(p, "summed_grad") for p in loaded.parameters):
        raise FedUnlearnError(f'"{local.train}" uses Opacus, whose noise would be seeded and unbooked. {USE_PRIVACY}')
    if loss is None:
        raise FedUnlearnError(f'"{local.train}" must return its mean training loss')
    if not math.isfinite(loss):
        raise Failure("its loss diverged; try a lower local.lr", Cause.DIVERGED)
    weights = state_dicts.to_vector(model.state_dict(), site.config.layout) if own else loaded.vector()
    return Trained(weights=weights, rows=len(rows), loss=float(loss), **site.conditions(rows, task.round, task.again))


def rows_for(site: Site, task: Train) -> Rows:
    if not (rows := site.rows(task.round, task.again)):
        raise Failure("it has no rows to train on", Cause.NO_ROWS)
    return rows


def local_update(loaded: state_dicts.FlatModel, settings: Settings) -> Update:
    """Make a round's optimiser. FedProx also pulls each step back towards the global model."""
    parameters, update = loaded.parameters, optimizer(loaded.parameters, settings.local)
    if settings.strategy != "fedprox":
        return update
    anchors = [p.detach().clone() for p in parameters]

    def pulled(gradients: Sequence[Tensor | None]) -> None:
        pulls = (settings.server.mu * (p.detach() - anchor) for p, anchor in zip(parameters, anchors, strict=True))
        update([pull if g is None else pull + g for g, pull in zip(gradients, pulls, strict=True)])

    return pulled


def descend(
    loaded: state_dicts.FlatModel, batches: Batches, criterion: Callable[[Tensor, Tensor], Tensor], epochs: float
) -> float:
    """Train, and return the mean loss."""
    settings, model, parameters = batches.site.settings, loaded.model, loaded.parameters
    update, total, seen = local_update(loaded, settings), torch.zeros((), device=parameters[0].device), 0
    endless = itertools.chain.from_iterable(itertools.repeat(batches))
    for x, y in itertools.islice(endless, math.ceil(epochs * len(batches))):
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
