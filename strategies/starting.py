"""Making a run folder for an experiment, or checking that one may go on under it."""

import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from fedunlearn.core import keyed_ids, state_dicts
from fedunlearn.core.omitted import RowNames
from fedunlearn.core.schema import Label, Schema
from fedunlearn.data import labels
from fedunlearn.data.encoding import example
from fedunlearn.data.source import Excluded, Survey
from fedunlearn.errors import NotFound, Refused, suggest
from fedunlearn.models.building import build
from fedunlearn.settings.definition import Settings
from fedunlearn.settings.loading import Experiment, refuse_changes
from fedunlearn.settings.record_ids import read_ids, read_subjects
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
        **_named_in_files(settings),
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


def excluded_at_start(settings: Settings) -> Excluded:
    """Name the rows and people that each client leaves out from the start. There is no run yet, so any key will do."""
    key, rows = keyed_ids.new_key(), excluded_rows(settings)
    people = keyed_ids.hashed(_excluded_subjects(settings), "subject", key)
    return lambda client: RowNames(rows=(*keyed_ids.hashed(rows.get(client, ()), "record", key), *people), key=key)


def _excluded_subjects(settings: Settings) -> tuple[str, ...]:
    if not settings.exclude_subjects:
        return ()
    if not settings.data.subject_column:
        raise Refused("exclude-subjects needs data.subject-column, which says who each row is about.")
    return tuple(map(settings.data.spelling, read_subjects(Path(settings.exclude_subjects))))


def _named_in_files(settings: Settings) -> dict[str, Any]:
    transfer_rows = read_ids(Path(settings.exclude_transfer_rows)) if settings.exclude_transfer_rows else []
    return {
        "excluded_rows": excluded_rows(settings),
        "excluded_subjects": _excluded_subjects(settings),
        "excluded_transfer_rows": tuple(transfer_rows),
    }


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
    old, new = stored.dotted(), settings.dotted()
    if moved := [
        key for key in ("exclude-samples", "exclude-subjects", "exclude-transfer-rows") if old[key] != new[key]
    ]:
        key, now = folder.id_key(), manifest.model_copy(update=_named_in_files(settings))
        if now.with_ids_hashed(key) != manifest.with_ids_hashed(key):
            raise Refused(f"{moved[0]} names other rows than this run was started with. Use a new folder.")
    return settings


def resume(folder: RunFolder, experiment: Experiment) -> None:
    """Take on the settings that may change. The caller holds the lock."""
    settings = resolved(folder, experiment)
    if Experiment(settings, experiment.home) != stored_experiment(folder):
        folder.amend(config=folder.config.model_copy(update={"settings": settings, "home": experiment.home}))
