"""Starting, resuming or extending a simulated run."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from fedunlearn.core.omitted import RowNames
from fedunlearn.core.schema import Schema, listing
from fedunlearn.data import overview
from fedunlearn.data.row_index import RowIndex
from fedunlearn.data.source import Source, Survey
from fedunlearn.data.sources import open_source, warn_of_unread_files
from fedunlearn.errors import Refused
from fedunlearn.hooks import couriers
from fedunlearn.hooks.caller import OnEvent, telling
from fedunlearn.models.building import check_training
from fedunlearn.service.listener import listening
from fedunlearn.settings import loading
from fedunlearn.simulations import joining
from fedunlearn.simulations.backends.table import Engine, find
from fedunlearn.simulations.data_cache import client_data
from fedunlearn.simulations.preflight import Preflight
from fedunlearn.simulations.run import Run
from fedunlearn.storage import receipts, status
from fedunlearn.storage.exclusions import Exclusions
from fedunlearn.storage.folder import RunFolder, is_run, refuse_other_files, site_folder
from fedunlearn.storage.manifest import Manifest
from fedunlearn.strategies import starting
from fedunlearn.strategies.loop import Loop, TestRows
from fedunlearn.system.console import logger
from fedunlearn.system.plugins import library_call


@library_call()
def train(
    experiment: str | Path | None = None,
    *,
    out: str | Path,
    settings: Mapping[str, Any] | None = None,
    engine: str | Engine = "local",
    home: str | Path | None = None,
    on_event: OnEvent | None = None,
) -> Run:
    """Train a federation into the folder `out`, or go on with the run that is there.

    `settings` holds dotted keys, such as `{"local.lr": 0.1}`, and overrides the experiment file. Without a file,
    relative paths and `module:function` names start from `home`, or else from the run's or the working folder.
    `on_event` is told of each round and request, now and in later calls of the `Run`.
    """
    out, connect = Path(out), find(engine)
    folder = RunFolder(out) if is_run(out) else None
    stored = starting.stored_experiment(folder) if folder else None
    file, home = Path(experiment) if experiment else None, Path(home).absolute() if home else None
    wanted = loading.load(file, settings or {}, stored, home)
    if folder and folder.manifest.deployed:
        raise Refused(f"{out} belongs to a deployment, whose server trains it.")
    if folder:
        loading.refuse_changes(folder.settings, wanted.settings)
    else:
        refuse_other_files(out)
    with listening(wanted.settings) as listener:
        warn_of_unread_files(wanted.settings)
        test, new_clients = _check_to_go_on(folder, wanted) if folder else (_create(out, wanted), {})
        run = Run(out, engine, on_event=on_event)
        receipts.signing_key(run.path)
        with ExitStack() as hooks, run.folder.locked():  # the hooks finish once the lock is free again
            starting.resume(run.folder, wanted)
            joining.join(run.folder, new_clients)
            hooks.enter_context(couriers.running(run.folder))
            tell = hooks.enter_context(telling(run.folder, on_event))
            with connect(run.folder) as backend:
                Loop(run.folder, backend, idle=tell).run(test, listener, run.admission)
    return run


def _create(out: Path, experiment: loading.Experiment) -> TestRows:
    """Make the run. Each client records its rows now, so that a change to its file is seen before it is picked."""
    source = open_source(experiment.settings, experiment.home)
    manifest, survey = plan(experiment, source)
    if any(use.column not in ("x", "y") for use in survey.uses):  # arrays have no roles to check
        logger.info("%s", "\n".join(overview.lines(survey.uses)))
    folder = RunFolder.create(out, manifest, survey.descriptions)
    for client, row_index in survey.row_indexes.items():
        row_index.moved_to(site_folder(folder.path, client)).save()
    return _test_rows(experiment, source, manifest.config.data)


def _check_to_go_on(folder: RunFolder, experiment: loading.Experiment) -> tuple[TestRows, dict[str, RowIndex]]:
    """Check that a run can go on, and read any new clients. Data in a new place must be what the run has trained on."""
    experiment = loading.Experiment(starting.resolved(folder, experiment), experiment.home)
    supposed = folder.supposing(settings=experiment.settings, home=experiment.home)
    moved = experiment.settings.data.source != folder.settings.data.source
    Preflight(supposed).before_training(range(1, status.read(folder).rounds + 1) if moved else range(0))
    source = open_source(experiment.settings, experiment.home)
    return _test_rows(experiment, source, folder.config.data), joining.new_clients(supposed, source)


def _test_rows(experiment: loading.Experiment, source: Source, first: Schema) -> TestRows:
    """Read the test rows, again if an erasure changes the schema. The source is let go: workers load their own."""
    rows = source.test(first)
    return lambda schema: rows if schema == first else open_source(experiment.settings, experiment.home).test(schema)


def plan(experiment: loading.Experiment, source: Source) -> tuple[Manifest, Survey]:
    """Plan a run, and check all that a simulation can check before it starts. Nothing is written."""
    settings = experiment.settings
    survey = source.survey(starting.excluded_at_start(settings))
    manifest = starting.plan(experiment, survey)
    exclusions, schema = Exclusions(manifest, ()), manifest.config.data
    omitted = exclusions.omissions(survey.clients)
    with_data = next(c for c in survey.clients if c in exclusions.eligible)
    rows = source.client_data(with_data, schema, None, omitted[with_data]).train
    check_training(manifest.config, rows)
    if settings.scenario.name != "none":
        starting.require_client(client := settings.scenario.client, survey.clients, "scenario.client")
        if client in exclusions.retained:
            client_data(source, manifest.config, client, None, omitted[client])
    for client, ids in manifest.excluded_rows.items():
        if client in exclusions.retained and (
            problem := source.client_data(client, schema, None, omitted[client]).problem(RowNames(rows=ids))
        ):
            raise Refused(f'exclude-samples names rows of client "{client}", but {problem}')
    if survey.empty:
        logger.warning("These clients have no data, and take no part: %s.", listing(survey.empty))
    return manifest, survey
