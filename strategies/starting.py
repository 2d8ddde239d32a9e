"""Making a run folder for an experiment, or checking that one may go on under it."""

import secrets
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from fedunlearn.core import state_dicts
from fedunlearn.core.schema import Label, Schema
from fedunlearn.data import labels
from fedunlearn.data.encoding import example
from fedunlearn.data.source import Survey
from fedunlearn.errors import NotFound, Refused, suggest
from fedunlearn.models.building import build
from fedunlearn.settings.definition import Settings
from fedunlearn.settings.loading import Experiment, refuse_changes
from fedunlearn.settings.record_ids import read_ids
from fedunlearn.settings.run_config import RunConfig
from fedunlearn.storage.folder import RunFolder
from fedunlearn.storage.manifest import Manifest
from fedunlearn.strategies.table import strategy_of
from fedunlearn.strategies.unlearners.table import UNLEARNERS
from fedunlearn.system import compute


def plan(experiment: Experiment, survey: Survey, deployed: bool = False) -> Manifest:
    """Work out all that is fixed at the start, and refuse what does not fit, before anything is written."""
    settings = experiment.settings
    compute.device(settings)
    excluded, rows = settings.exclude, excluded_rows(settings)
    for key, clients in {"exclude": excluded, "exclude-samples": tuple(rows)}.items():
        for client in clients:
            require_client(client, survey.clients, key)
    all_classes = survey.all_classes or survey.schema.classes
    for label in settings.exclude_classes:
        survey.schema.model_copy(update={"classes": all_classes}).class_index(label)
    transfer_rows = read_ids(Path(settings.exclude_transfer_rows)) if settings.exclude_transfer_rows else []
    if not set(survey.clients).difference(excluded, survey.empty):
        raise Refused("no client with data is left to train.")
    with compute.reproducible(settings):
        schema, model = fitting_model(experiment, survey.schema, all_classes)
        layout = state_dicts.find_layout(model, example(schema))
        found = {key: value for method in UNLEARNERS for key, value in method.inspect(model, schema, settings).items()}
    # The server cannot know what hardware real sites have.
    device = compute.chosen_device(settings, 0 if deployed else sum(p.numel() for p in model.parameters()))
    settings = settings.model_copy(update={"device": device})
    config = RunConfig(run=secrets.token_hex(8), settings=settings, home=experiment.home, data=schema, layout=layout)
    manifest = Manifest(
        config=config,
        clients=survey.clients,
        empty=survey.empty,
        excluded_rows=rows,
        excluded_transfer_rows=transfer_rows,
        test_classes=survey.test_classes,
        deployed=deployed,
        **found,
    )
    strategy_of(settings).check(manifest)
    return manifest


def fitting_model(experiment: Experiment, schema: Schema, all_classes: Sequence[Label]) -> tuple[Schema, nn.Module]:
    """Build a schema's model. One whose outputs are fixed at `all_classes` keeps them, and the schema says so."""
    settings = experiment.settings
    try:
        return schema, build(settings.model, schema, experiment.home, settings.seed)
    except Refused:
        if len(all_classes) == len(schema.classes):
            raise
    schema = schema.model_copy(update={"classes": labels.unnamed(all_classes, schema.classes)})
    return schema, build(settings.model, schema, experiment.home, settings.seed)


def excluded_rows(settings: Settings) -> dict[str, tuple[str, ...]]:
    """Read what the files of `exclude-samples` name."""
    rows: dict[str, tuple[str, ...]] = {}
    for client, file in settings.sample_files:
        rows[client] = (*rows.get(client, ()), *read_ids(Path(file)))
    return rows


def require_client(client: str, roster: list[str], key: str) -> None:
    if client not in roster:
        hint = suggest(client, roster)
        raise NotFound(f'{key} names "{client}", which is not one of the {len(roster)} clients.{hint}')


def stored_experiment(folder: RunFolder) -> Experiment:
    return Experiment(folder.settings, Path(folder.config.home))


def resolved(folder: RunFolder, experiment: Experiment) -> Settings:
    """Work out the settings under which a run would go on, or refuse them."""
    stored, manifest, settings = folder.settings, folder.manifest, experiment.settings
    if settings.device == "auto":
        settings = settings.model_copy(update={"device": stored.device})
    if settings.data.quotes == "auto":
        data = settings.data.model_copy(update={"quotes": stored.data.quotes})
        settings = settings.model_copy(update={"data": data})
    refuse_changes(stored, settings)
    done = (folder.database.fact("served") or {}).get("rounds", 0)
    if settings.rounds < min(done, stored.rounds):
        raise Refused(f"rounds cannot be {settings.rounds}: {folder.path.name} has already trained {done}.")
    if settings.exclude_samples != stored.exclude_samples and excluded_rows(settings) != manifest.excluded_rows:
        raise Refused("exclude-samples names other rows than this run was started with. Use a new folder.")
    file = settings.exclude_transfer_rows
    if file != stored.exclude_transfer_rows and tuple(read_ids(Path(file or ""))) != manifest.excluded_transfer_rows:
        raise Refused("exclude-transfer-rows names other rows than this run was started with. Use a new folder.")
    return settings


def resume(folder: RunFolder, experiment: Experiment) -> None:
    """Take on the settings that may change. The caller holds the lock."""
    settings = resolved(folder, experiment)
    if Experiment(settings, experiment.home) != stored_experiment(folder):
        folder.amend(config=folder.config.model_copy(update={"settings": settings, "home": experiment.home}))
