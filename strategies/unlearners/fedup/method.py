"""`fedup`: leave the weights alone, and put one filter in front of the classifier for all live suppressions."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

from torch import nn

from fedunlearn.core import seeding
from fedunlearn.core.failures import first_reason
from fedunlearn.core.features import FeatureSplit, find_split
from fedunlearn.core.schema import Label, Schema
from fedunlearn.data.encoding import example
from fedunlearn.errors import Refused
from fedunlearn.methods.fedup import mixture
from fedunlearn.methods.fedup.filter import train_filter
from fedunlearn.serving.averaged import Averaged
from fedunlearn.serving.fedup import Suppressions
from fedunlearn.settings.definition import Settings
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.request import Request, Target
from fedunlearn.storage.rounds import RoundLog
from fedunlearn.storage.store import Artefact, Staged, client_source
from fedunlearn.strategies.averaging import Averaging
from fedunlearn.strategies.backend import Backend
from fedunlearn.strategies.qualifications import names
from fedunlearn.strategies.unlearners.base import Candidate, Report, Unlearner
from fedunlearn.strategies.unlearners.fedup.centroids import gather
from fedunlearn.system import compute

FAINT = 0.5
CONDITIONAL = (
    "Epsilon covers the released centroids alone, given the feature extractor. That was trained on the same rows with "
    "no noise, so the model is not differentially private."
)
WITH_TRAINING = "Epsilon is that of one release of centroids. `status` shows each client's total, with its training."
NOBODY = "No client has rows about them, so the model is as it was."
MISSING = "The filter was fitted without {}, from which no centroids came."
SEEDED = "The noise came from the run's seed, as this is a simulation, so it hides nothing from whoever has the run."


class FilterReport(Report, frozen=True):
    epsilon: float
    delta: float
    filter: Literal["none", "fitted"] = "none"
    releases: int | None = None
    releases_asked_for: int | None = None
    missing: list[str] | None = None
    split: str | None = None
    hidden_classes: list[Label] | None = None
    pushed_away: list[Label] | None = None
    signal: float | None = None
    noise: str | None = None


class FedUPUnlearner(Unlearner[Averaging]):
    name = "fedup"
    strategy = Averaging
    promise = "suppressed"

    def inspect(self, model: nn.Module, schema: Schema, settings: Settings) -> dict[str, Any]:
        if reason := schema.not_a_classifier:
            if settings.fedup.split or settings.fedup.upload == "after-training":
                schema.require_classifier("fedup")
            return {"unsplittable": reason}
        try:
            find_split(model, example(schema), settings.fedup.split, "fedup.split")
        except Refused as problem:
            if settings.fedup.split or settings.fedup.upload == "after-training":
                raise
            return {"unsplittable": str(problem)}
        return {}

    def is_default_for(self, target: Target) -> bool:
        return target.label is not None  # for anything else, people mean erasure

    def refusal(self, folder: RunFolder, request: Request) -> str | None:
        return folder.manifest.unsplittable

    def plan(self, folder: RunFolder, request: Request) -> dict[str, Any]:
        number = RoundLog(folder).rounds
        retained = folder.exclusions().eligible.difference(request.target.whole_clients)
        stored = {release.key for release in folder.store.all("centroids") if release.notes["round"] == number}
        asked = retained - stored.difference(request.holders)
        return _privacy(folder) | {"releases_needed": len(asked)}

    def unlearn(self, strategy: Averaging, backend: Backend, request: Request) -> Candidate:
        folder = strategy.folder
        marks = Suppressions(folder, strategy.log.rounds).marks
        if request.action == "restore":
            lifted = [mark for mark in marks if mark.notes["request"] == request.refers_to]
            fit = _refit(strategy, backend, [mark for mark in marks if mark not in lifted])
            return dataclasses.replace(fit, guarantee=None, retired=["filter/0", *(mark.name for mark in lifted)])
        target, notes = request.target, {"request": request.id}
        owners = [[client_source(client)] for client in request.holders] if target.client_rows else [[]]
        parts = [[source, *owner] for source in target.sources for owner in owners]
        new = [folder.store.stage("suppression", f"{request.id}/{i}", None, own, notes) for i, own in enumerate(parts)]
        if not new:
            return Candidate("suppressed", report=FilterReport(**_privacy(folder), note=NOBODY))
        fit = _refit(strategy, backend, marks + [item.artefact for item in new], target)
        return dataclasses.replace(fit, staged=[*new, *fit.staged])

    def outlasts_hold(self, folder: RunFolder) -> Candidate:
        store, in_force = folder.store, {request.id for request in folder.exclusions().in_force}
        since = [*(mark for mark in store.all("suppression") if not store.is_on_hold(mark)), *store.all("spend")]
        lifted = [mark.name for mark in store.on_hold("suppression") if mark.notes["request"] not in in_force]
        return Candidate(None, [Staged(artefact, store.sources(artefact)) for artefact in since], lifted)

    def mend(self, strategy: Averaging, backend: Backend) -> Candidate | None:
        live = Suppressions(strategy.folder, strategy.log.rounds)
        if not live.stale:
            return None
        fit = _refit(strategy, backend, live.marks)
        fitted = any(item.artefact.kind == "filter" for item in fit.staged)
        return dataclasses.replace(fit, follows_up=live.stale if fitted else ())

    def after_training(self, strategy: Averaging, backend: Backend) -> Candidate | None:
        folder, mended = strategy.folder, self.mend(strategy, backend)
        if mended is None and folder.settings.fedup.upload == "after-training":
            return Candidate(None, gather(folder, backend, _split(folder)).staged)
        return mended


def _refit(strategy: Averaging, backend: Backend, marks: Sequence[Artefact], new: Target | None = None) -> Candidate:
    """Fit a filter for `marks`. Where none can be had, classes are still masked, and the rest shows as stale."""
    folder, number = strategy.folder, strategy.log.rounds
    details, scope = _privacy(folder), WITH_TRAINING if folder.settings.privacy.noise else CONDITIONAL
    if not marks:
        return Candidate("suppressed", report=FilterReport(**details))
    if number < folder.settings.rounds:  # the next round would outdate a release, and budgets pay for few
        note = "Training goes on, so the filter is fitted when it ends. Until then only classes are masked."
        return Candidate("suppressed", report=FilterReport(**details, note=note), qualifications=[scope])
    split = _split(folder)
    got = gather(folder, backend, split)
    classes = folder.config.data.classes
    found = mixture.estimate(*got.pools(folder), len(classes))
    details |= {"releases": len(got.releases), "releases_asked_for": got.asked, "missing": sorted(got.missing)}
    seeded = any(release.notes["seeded"] for release in got.releases.values())
    limits = [scope, *[SEEDED] * seeded, *[MISSING.format(names(got.missing))] * bool(got.missing)]
    if found is None:
        why = f"too few centroids came: {first_reason(got.missing)}" if got.missing else "the noise hides every class"
        if new and not new.label and not got.staged:
            raise Refused(f"{why}.")
        report = FilterReport(**details, note=f"No filter was fitted, as {why}.")
        return Candidate("suppressed", got.staged, report=report, qualifications=limits)
    # A class that only the suppressed clients held has no centroid to train on, so it is masked as well.
    live = Suppressions(folder, number)
    of_data = not all(map(live.label, marks))
    absent = found.absent if of_data and not got.missing else []
    hidden = sorted({*absent, *live.classes(marks)})
    tensors = train_filter(split, found, hidden, seeding.seed_for(folder.settings.seed, "filter"))
    sources = [f"checkpoint/{number}", *(artefact.name for artefact in (*marks, *got.releases.values()))]
    notes = {"round": number, "split": split.name, "classes": absent, "requests": [m.notes["request"] for m in marks]}
    details |= {
        "filter": "fitted",
        "split": split.name,
        "hidden_classes": [classes[position] for position in hidden],
        "pushed_away": [classes[c] for c in found.labels[found.pushed & (found.shares > 0)].unique().tolist()],
        "signal": round(found.trust, 3),
        "noise": "seeded, as this is a simulation" if seeded else "from each site's operating system",
    }
    if of_data and found.trust < FAINT:
        details["note"] = "The centroids are mostly noise, so the filter changes little. Raise fedup.epsilon, or erase."
    staged = [*got.staged, folder.store.stage("filter", 0, tensors, sources, notes)]
    return Candidate("suppressed", staged, report=FilterReport(**details), qualifications=limits)


def _split(folder: RunFolder) -> FeatureSplit:
    model = Averaged(folder).base().to(compute.device(folder.settings))
    return find_split(model, example(folder.config.data), folder.settings.fedup.split, "fedup.split")


def _privacy(folder: RunFolder) -> dict[str, Any]:
    return {"epsilon": folder.settings.fedup.epsilon, "delta": folder.settings.fedup.delta}
