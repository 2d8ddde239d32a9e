"""Making a run folder for an experiment, or checking that one may go on under it."""

import secrets
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor, nn

from fedunlearn import compute
from fedunlearn.data import labels
from fedunlearn.data.encoding import example
from fedunlearn.data.schema import Label, Schema
from fedunlearn.data.source import Survey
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
    excluded, rows = comma_list(settings.exclude), excluded_rows(settings)
    for key, clients in {"exclude": excluded, "exclude-samples": list(rows)}.items():
        for client in clients:
            require_client(client, survey.clients, key)
    slots = survey.all_classes or survey.schema.classes
    for label in comma_list(settings.exclude_classes):
        survey.schema.model_copy(update={"classes": slots}).class_index(label)
    transfer_rows = read_ids(Path(settings.exclude_transfer_rows)) if settings.exclude_transfer_rows else []
    if transfer_rows and settings.strategy != "purge":
        raise Refused('exclude-transfer-rows needs strategy = "purge": no other has transfer rows.')
    if not set(survey.clients).difference(excluded, survey.empty):
        raise Refused("no client with data is left to train.")
    with compute.reproducible(settings):
        schema, model = fitting_model(experiment, survey.schema, slots)
        layout = state.find_layout(model, example(schema))
        unsplittable = _split_problem(model, example(schema), settings)
    # The server cannot know what hardware real sites have.
    device = compute.chosen_device(settings, 0 if deployed else sum(p.numel() for p in model.parameters()))
    settings = settings.model_copy(update={"device": device})
    brief = Brief(run=secrets.token_hex(8), settings=settings, home=experiment.home, data=schema, layout=layout)
    manifest = Manifest(
        brief=brief,
        clients=survey.clients,
        empty=survey.empty,
        excluded_rows=rows,
        excluded_transfer_rows=transfer_rows,
        test_classes=survey.test_classes,
        unsplittable=unsplittable,
        deployed=deployed,
    )
    strategy_named(settings.strategy).check(manifest)
    return manifest


def fitting_model(experiment: Experiment, schema: Schema, slots: Sequence[Label]) -> tuple[Schema, nn.Module]:
    """The model for a schema. One whose outputs are fixed at `slots` keeps them, under a schema that says so."""
    settings = experiment.settings
    try:
        return schema, build(settings.model, schema, experiment.home, settings.seed)
    except Refused:
        if len(slots) == len(schema.classes):
            raise
    schema = schema.model_copy(update={"classes": labels.unnamed(slots, schema.classes)})
    return schema, build(settings.model, schema, experiment.home, settings.seed)


def excluded_rows(settings: Settings) -> dict[str, tuple[str, ...]]:
    """What the files of `exclude-samples` name."""
    rows: dict[str, tuple[str, ...]] = {}
    for client, file in sample_files(settings.exclude_samples):
        rows[client] = (*rows.get(client, ()), *read_ids(Path(file)))
    return rows


def require_client(client: str, roster: list[str], key: str) -> None:
    if client not in roster:
        raise NotFound(
            f'{key} names "{client}", which is not one of the {len(roster)} clients.{suggest(client, roster)}'
        )


def stored_experiment(folder: RunFolder) -> Experiment:
    return Experiment(folder.settings, Path(folder.brief.home))


def resolved(folder: RunFolder, experiment: Experiment) -> Settings:
    """The settings under which a run would go on, or else a refusal."""
    stored, manifest, settings = folder.settings, folder.manifest, experiment.settings
    if settings.device == "auto":
        settings = settings.model_copy(update={"device": stored.device})
    refuse_changes(stored, settings)
    done = (folder.database.fact("served") or {}).get("rounds", 0)
    if settings.rounds < min(done, stored.rounds):
        raise Refused(f"rounds cannot be {settings.rounds}: {folder.path.name} has already trained {done}.")
    if settings.exclude_samples != stored.exclude_samples and excluded_rows(settings) != manifest.excluded_rows:
        raise Refused("exclude-samples names other rows than this run was started with. Use a new folder.")
    transfer = settings.exclude_transfer_rows
    if transfer != stored.exclude_transfer_rows and tuple(read_ids(Path(transfer))) != manifest.excluded_transfer_rows:
        raise Refused("exclude-transfer-rows names other rows than this run was started with. Use a new folder.")
    return settings


def resume(folder: RunFolder, experiment: Experiment) -> None:
    """Take on the settings that may change. The caller holds the lock."""
    settings = resolved(folder, experiment)
    if Experiment(settings, experiment.home) != stored_experiment(folder):
        folder.amend(brief=folder.manifest.with_brief(settings=settings, home=experiment.home).brief)


def _split_problem(model: nn.Module, x: Tensor, settings: Settings) -> str | None:
    """Found now, so that accepting a request never has to build the model."""
    try:
        find_split(model, x, settings.fedup.split)
    except Refused as problem:
        if settings.fedup.split or settings.fedup.upload == "after-training":
            raise
        return str(problem)
    return None
