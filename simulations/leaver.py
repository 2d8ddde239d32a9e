"""A leaving client's part in a rival method."""

import numpy as np

from fedunlearn.clients.batches import Batches
from fedunlearn.clients.site import Site
from fedunlearn.core import seeding, state_dicts
from fedunlearn.core.messages import RunFunction, Weights
from fedunlearn.core.tensors import seeded
from fedunlearn.methods.target_rows import RunOnTarget
from fedunlearn.system import compute, plugins


def run_function(site: Site, task: RunFunction) -> Weights:
    model, work = site.model(task.weights).train(), plugins.load(task.function, site.config.home)
    rows = site.kept(site.data.train)
    if isinstance(task, RunOnTarget):
        rows = site.data.train.take(np.isin(site.data.train.keys, site.data.named(task.names)))
    if not rows:
        return Weights(weights=task.weights)
    batches = Batches(site, rows, round=0)
    with seeded(seeding.seed_for(site.settings.seed, "experiment", site.id)):
        work(model, batches, task.given.to(compute.device(site.settings), copy=True), **task.options)
    model.eval().zero_grad()
    return Weights(weights=state_dicts.to_vector(model.state_dict(), site.config.layout))
