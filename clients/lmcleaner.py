"""Measuring the divergence behind the estimate of an LMCleaner erasure."""

from fedunlearn.clients import budget
from fedunlearn.clients.site import Site
from fedunlearn.core import inference
from fedunlearn.core.rows import sample
from fedunlearn.methods.lmcleaner.constants import JUDGED_ROWS
from fedunlearn.methods.lmcleaner.messages import Divergence, MeasureDivergence


def measure_divergence(site: Site, task: MeasureDivergence) -> Divergence:
    budget.refuse_if_private(site, "a divergence on its rows")
    rows = sample(site.kept(site.data.train), JUDGED_ROWS)
    ours, theirs = (inference.logits(site.model(weights), rows.x) for weights in (task.weights, task.other))
    return Divergence(rows=len(rows), kl=site.config.task.divergence(theirs, ours))


HANDLERS = {MeasureDivergence: measure_divergence}
