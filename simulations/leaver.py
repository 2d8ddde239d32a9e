"""A leaving client's part in a rival method."""

from fedunlearn.clients.site import Site
from fedunlearn.clients.training import Batches
from fedunlearn.core import seeding, state_dicts
from fedunlearn.core.messages import RunFunction, Weights
from fedunlearn.core.tensors import seeded
from fedunlearn.system import compute, plugins


def run_function(site: Site, task: RunFunction) -> Weights:
    model, work = site.model(task.weights).train(), plugins.load(task.function, site.config.home)
    batches = Batches(site, site.kept(site.data.train), round=0)
    with seeded(seeding.seed_for(site.settings.seed, "experiment", site.id)):
        work(model, batches, task.given.to(compute.device(site.settings), copy=True), **task.options)
    model.eval().zero_grad()
    return Weights(weights=state_dicts.to_vector(model.state_dict(), site.config.layout))
