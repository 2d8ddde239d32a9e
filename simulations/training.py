"""Starting, resuming or extending a simulated run."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedunlearn.data.schema import Schema, listing
from fedunlearn.data.source import Source, Survey
from fedunlearn.data.sources import open_source
from fedunlearn.errors import Refused
from fedunlearn.ledger import receipts, status
from fedunlearn.ledger.folder import RunFolder, is_run, refuse_other_files, site_folder
from fedunlearn.ledger.manifest import Manifest
from fedunlearn.ledger.standing import Standing
from fedunlearn.models.building import check_fit, rebuild
from fedunlearn.service.listener import listening
from fedunlearn.settings import loading
from simulations.engines.table import Engine, find
from simulations.holdings import holding
from simulations.preflight import Preflight
from simulations.run import Run
from strategies import starting
from strategies.loop import Loop, TestRows

logger = logging.getLogger("fedunlearn")


def train(
    experiment: str | Path | None = None,
    *,
    out: str | Path,
    settings: Mapping[str, Any] | None = None,
    engine: str | Engine = "local",
    home: str | Path | None = None,
) -> Run:
    """Train a federation into the folder `out`, or go on with the run that is there.

    `settings` holds dotted keys, such as `{"local.lr": 0.1}`, and overrides the experiment file. Without a file,
    relative paths and `module:function` names start from `home`, or else from the run's or the working folder.
    """
    out, connect = Path(out), find(engine)
    folder = RunFolder(out) if is_run(out) else None
    stored = starting.stored_experiment(folder) if folder else None
    wanted = loading.load(
        Path(experiment) if experiment else None, settings or {}, stored, Path(home).absolute() if home else None
    )
    if folder and folder.manifest.deployed:
        raise Refused(f"{out} belongs to a deployment, whose server trains it.")
    if folder:
        loading.refuse_changes(folder.settings, wanted.settings)
    else:
        refuse_other_files(out)
    with listening(wanted.settings) as listener:
        test = _check_to_go_on(folder, wanted) if folder else _create(out, wanted)
        run = Run(out, engine)
        receipts.signing_key(run.path)
        with run.folder.hold():
            starting.resume(run.folder, wanted)
            with connect(run.folder) as grid:
                Loop(run.folder, grid).run(test, listener, run.admission)
    return run


def _create(out: Path, experiment: loading.Experiment) -> TestRows:
    """Each client records its rows now, so that a change to its file is seen even before it is first picked."""
    source = open_source(experiment.settings, experiment.home)
    manifest, survey = plan(experiment, source)
    folder = RunFolder.create(out, manifest, survey.descriptions)
    for client, register in survey.registers.items():
        register.moved_to(site_folder(folder.path, client)).save()
    return _test_rows(experiment, source, manifest.brief.data)


def _check_to_go_on(folder: RunFolder, experiment: loading.Experiment) -> TestRows:
    """Data in a new place must be what the run has trained on."""
    preflight = Preflight(folder.supposing(settings=starting.resolved(folder, experiment), home=experiment.home))
    moved = experiment.settings.data.source != folder.settings.data.source
    preflight.before_training(range(1, status.read(folder).rounds + 1) if moved else range(0))
    return _test_rows(experiment, open_source(experiment.settings, experiment.home), folder.brief.data)


def _test_rows(experiment: loading.Experiment, source: Source, first: Schema) -> TestRows:
    """The source is let go, as the workers load their own rows. An erasure can change the schema, though."""
    rows = source.test(first)
    return lambda schema: rows if schema == first else open_source(experiment.settings, experiment.home).test(schema)


def plan(experiment: loading.Experiment, source: Source) -> tuple[Manifest, Survey]:
    """Checks all that a simulation can check before it starts. Nothing is written."""
    settings = experiment.settings
    survey = source.survey(starting.excluded_rows(settings))
    manifest = starting.plan(experiment, survey)
    standing, schema = Standing(manifest, ()), manifest.brief.data
    omitted, with_data = standing.omissions(survey.clients), next(c for c in survey.clients if c in standing.eligible)
    rows = source.holding(with_data, schema, None, omitted[with_data]).train
    check_fit(settings.model.name, rebuild(manifest.brief), rows.x[:64], schema)
    if settings.scenario.name != "none":
        starting.require_client(client := settings.scenario.client, survey.clients, "scenario.client")
        if client in standing.retained:
            holding(source, manifest.brief, client, None, omitted[client])
    for client, ids in manifest.excluded_rows.items():
        if client in standing.retained and (
            problem := source.holding(client, schema, None, omitted[client]).problem(ids)
        ):
            raise Refused(f'exclude-samples names rows of client "{client}", but {problem}')
    if survey.empty:
        logger.warning("These clients have no data, and take no part: %s.", listing(survey.empty))
    return manifest, survey
