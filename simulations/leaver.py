"""A leaving client's part in a rival method."""

from clients.site import Site
from clients.training import Batches
from fedunlearn import compute, draws, plugins
from fedunlearn.messages import Experiment, Outcome
from fedunlearn.models import state


def experiment(site: Site, task: Experiment) -> Outcome:
    model, work = site.model(task.weights).train(), plugins.load_once(task.function, site.brief.home)
    batches = Batches(site, site.kept(site.holding.train), round=0)
    with compute.seeded(draws.seed_for(site.settings.seed, "experiment", site.id)):
        work(model, batches, task.given.to(compute.device(site.settings)), **task.options)
    model.eval().zero_grad()
    return Outcome(weights=state.flatten(model.state_dict(), site.brief.layout))
