"""Measuring the divergence behind the estimate of an LMCleaner erasure."""

from collections.abc import Iterator

from torch import Tensor

from fedunlearn.clients import budget
from fedunlearn.clients.site import Site
from fedunlearn.core import inference
from fedunlearn.core.rows import sample
from fedunlearn.methods.lmcleaner.constants import JUDGED_ROWS
from fedunlearn.methods.lmcleaner.messages import Divergence, MeasureDivergence


def measure_divergence(site: Site, task: MeasureDivergence) -> Divergence:
    budget.refuse_if_private(site, "a divergence on its rows")
    rows = sample(site.kept(site.data.train), JUDGED_ROWS)

    def outputs(weights: Tensor) -> Iterator[Tensor]:  # the two share one model, so each batch loads its own weights
        return (inference.logits(site.model(weights), batch) for batch in rows.x.split(site.config.task.batch))

    kl = inference.divergence(site.config.task, outputs(task.other), outputs(task.weights))
    return Divergence(rows=len(rows), kl=kl)


HANDLERS = {MeasureDivergence: measure_divergence}
