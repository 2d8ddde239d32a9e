"""Making a run folder for an experiment, or checking that one may go on under it."""

import secrets
from dataclasses import replace
from pathlib import Path

from torch import Tensor, nn

from fedunlearn import compute
from fedunlearn.data.encoding import example
from fedunlearn.data.sources import Survey
from fedunlearn.errors import NotFound, Refused, suggest
from fedunlearn.fedup.split import find_split
from fedunlearn.ledger.folder import RunFolder
from fedunlearn.ledger.manifest import Brief, Manifest
from fedunlearn.models import state
from fedunlearn.models.building import build
from fedunlearn.settings.definition import Settings, comma_list, sample_files
from fedunlearn.settings.loading import Experiment, refuse_changes
from fedunlearn.settings.record_ids import read_ids
from strategies.table import strategy_named


def plan(experiment: Experiment, survey: Survey, deployed: bool = False) -> Manifest:
    """Everything that is fixed at the start. It refuses what does not fit, before anything is written."""
    settings = experiment.settings
    compute.device(settings)
    excluded = comma_list(settings.exclude)
    for client in excluded:
        require_client(client, survey.clients, "exclude")
    rows: dict[str, list[str]] = {}
    for client, file in sample_files(settings.exclude_samples):
        require_client(client, survey.clients, "exclude-samples")
        rows.setdefault(client, []).extend(read_ids(Path(file)))
    for label in comma_list(settings.exclude_classes):
        survey.schema.class_index(label)
    transfer_rows = read_ids(Path(settings.exclude_transfer_rows)) if settings.exclude_transfer_rows else []
    if transfer_rows and settings.strategy != "purge":
        raise Refused('exclude-transfer-rows needs strategy = "purge": no other has transfer rows.')
    if not set(survey.clients).difference(excluded, survey.empty):
        raise Refused("no client with data is left to train.")
    with compute.reproducible(settings):
        model = build(settings.model, survey.schema, experiment.home, settings.seed)
        layout = state.find_layout(model, example(survey.schema))
        unsplittable = _split_problem(model, example(survey.schema), settings)
    # The server cannot know what hardware real sites have.
    device = compute.chosen_device(settings, 0 if deployed else sum(p.numel() for p in model.parameters()))
    settings = settings.model_copy(update={"device": device})
    brief = Brief(run=secrets.token_hex(8), settings=settings, home=experiment.home, data=survey.schema, layout=layout)
    manifest = Manifest(
        brief=brief,
        clients=survey.clients,
        empty=survey.empty,
        excluded_rows=rows,
        excluded_transfer_rows=transfer_rows,
        unsplittable=unsplittable,
        deployed=deployed,
    )
    strategy_named(settings.strategy).check(manifest)
    return manifest


def require_client(client: str, roster: list[str], key: str) -> None:
    if client not in roster:
        raise NotFound(
            f'{key} names "{client}", which is not one of the {len(roster)} clients.{suggest(client, roster)}'
        )


def stored_experiment(folder: RunFolder) -> Experiment:
    return Experiment(folder.settings, Path(folder.brief.home))


def resume(folder: RunFolder, experiment: Experiment) -> None:
    """Take on the settings that may change. The caller holds the lock."""
    if experiment.settings.device == "auto":
        experiment = replace(
            experiment, settings=experiment.settings.model_copy(update={"device": folder.settings.device})
        )
    refuse_changes(folder.settings, experiment.settings)
    done = (folder.database.fact("served") or {}).get("rounds", 0)
    if experiment.settings.rounds < min(done, folder.settings.rounds):
        raise Refused(f"rounds cannot be {experiment.settings.rounds}: {folder.path.name} has already trained {done}.")
    if experiment != stored_experiment(folder):
        folder.amend(brief=folder.brief.model_copy(update={"settings": experiment.settings, "home": experiment.home}))


def _split_problem(model: nn.Module, x: Tensor, settings: Settings) -> str | None:
    """Found now, so that accepting a request never has to build the model."""
    try:
        find_split(model, x, settings.fedup.split)
    except Refused as problem:
        if settings.fedup.split or settings.fedup.upload == "after-training":
            raise
        return str(problem)
    return None
