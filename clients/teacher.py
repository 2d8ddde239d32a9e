"""A client as a PURGE teacher: trained on its own rows in slices, and never leaving its own disk."""

import torch
from safetensors.torch import load
from torch import Tensor

from clients.site import Site
from clients.teacher_checkpoints import Checkpoints
from fedunlearn import compute
from fedunlearn.data.rows import Rows
from fedunlearn.messages import Evaluated
from fedunlearn.models import inference
from fedunlearn.purge import ensemble, labels
from fedunlearn.purge.learner import Learner
from fedunlearn.purge.messages import Score, Taught, Teach
from fedunlearn.purge.plan import deal, epochs_for, teacher_models


def teach(site: Site, task: Teach) -> Taught:
    site.check_rows(task.named_rows)
    settings, classes = site.settings.purge, len(site.brief.data.classes)
    rows = site.rows(1, task.again)
    numbers = deal(rows.keys, settings.teacher_slices, site.settings.seed, "teacher slice", site.id)
    slices = (rows.take(numbers == number) for number in range(settings.teacher_slices))
    checkpoints = Checkpoints(site.folder / "teacher", site.brief.run, slices)
    checkpoints.roll_back(to_start=task.afresh or not rows)
    counts = rows.y.bincount(minlength=classes)
    conditions = site.conditions(rows, 1, task.again)
    if not rows:
        return Taught(labels=torch.empty(0, classes), counts=counts, **conditions)

    models = teacher_models(site.settings)
    learner = Learner(site.brief, models.get(site.id, models[""]), "teacher", site.id, settings.teacher_lr)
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
    rows = site.kept(site.holding.held_out)
    model = ensemble.assemble(site.brief, load(task.ensemble.numpy().tobytes())).to(compute.device(site.settings))
    return Evaluated(rows=len(rows), correct=inference.correct(model, rows))


def _fit(site: Site, learner: Learner, number: int, rows: Rows) -> None:
    """The log class counts take up the client's skew, so that the bare logits are free of it.

    They count the slices so far alone: a row in a later slice must leave no trace in this checkpoint.
    """
    settings = site.settings.purge
    skew = rows.y.bincount(minlength=len(site.brief.data.classes)).log().to(compute.device(site.settings))

    def adjust(logits: Tensor) -> Tensor:
        site.check_time()
        return logits + skew if settings.corrections else logits

    epochs = epochs_for(settings.teacher_epochs, settings.teacher_slices, len(rows) / settings.batch_size)
    learner.fit(number, epochs, rows.x, rows.y, rows.keys, adjust)
