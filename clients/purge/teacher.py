"""A client as a PURGE teacher: trained on its own rows in slices, and never leaving its own disk."""

from functools import partial

import torch
from safetensors.torch import load
from torch import Tensor

from fedunlearn.clients import budget
from fedunlearn.clients.purge.checkpoints import Checkpoints
from fedunlearn.clients.site import Site
from fedunlearn.core import inference
from fedunlearn.core.messages import Evaluated
from fedunlearn.core.rows import Rows
from fedunlearn.methods.purge import ensemble, labels
from fedunlearn.methods.purge.learner import Learner
from fedunlearn.methods.purge.messages import Score, Taught, Teach
from fedunlearn.methods.purge.plan import assign_parts, epochs_for
from fedunlearn.models.building import build_to_train, rebuild
from fedunlearn.system import compute


def teach(site: Site, task: Teach) -> Taught:
    budget.refuse_if_private(site, "a teacher's labels")
    site.check_rows(site.names(task.named_rows))
    settings, classes = site.settings.purge, len(site.config.data.classes)
    rows = site.rows(1, task.again)
    numbers = assign_parts(rows.keys, settings.teacher_slices, site.settings.seed, "teacher slice", site.id)
    slices = (rows.take(numbers == number) for number in range(settings.teacher_slices))
    checkpoints = Checkpoints(site.folder / "teacher", site.config.run, slices)
    checkpoints.roll_back(to_start=task.afresh or not rows)
    counts = rows.y.bincount(minlength=classes)
    conditions = site.conditions(rows, 1, task.again)
    if not rows:
        return Taught(labels=torch.empty(0, classes), counts=counts, **conditions)

    models = {"": site.settings.model.name} | settings.teacher_architectures()
    build = partial(build_to_train, site.config, models.get(site.id, models[""]))
    learner = Learner(build, site.config.data.shape, settings, site.settings.seed, "teacher", site.id)
    done, checkpoint = checkpoints.latest()
    if checkpoint:
        learner.restore(checkpoint)
    for number in range(done, settings.teacher_slices):
        _fit(site, learner, number, rows.take(numbers <= number))
        site.check_time()  # one that was given up on must not write what a request has since erased
        checkpoints.save(number, learner.checkpoint(last=number == settings.teacher_slices - 1))
    counts = counts if settings.corrections else torch.ones_like(counts)
    logits = inference.logits(learner.model, task.x)
    return Taught(labels=labels.soften(logits, counts, settings.temperature), counts=counts, **conditions)


def score(site: Site, task: Score) -> Evaluated:
    budget.refuse_if_private(site, "an ensemble's score")
    model = ensemble.assemble(partial(rebuild, site.config), load(task.ensemble.numpy().tobytes()))
    return site.evaluate(model.to(compute.device(site.settings)))


def _fit(site: Site, learner: Learner, number: int, rows: Rows) -> None:
    """Train one slice. The log class counts take up the client's skew, so that the bare logits are free of it.

    They count the slices so far alone: a row in a later slice must leave no trace in this checkpoint.
    """
    settings = site.settings.purge
    skew = rows.y.bincount(minlength=len(site.config.data.classes)).log().to(compute.device(site.settings))

    def adjust(logits: Tensor) -> Tensor:
        site.check_time()
        return logits + skew if settings.corrections else logits

    epochs = epochs_for(settings.teacher_epochs, settings.teacher_slices, len(rows) / settings.batch_size)
    learner.fit(number, epochs, rows.x, rows.y, rows.keys, adjust)


HANDLERS = {Teach: teach, Score: score}
